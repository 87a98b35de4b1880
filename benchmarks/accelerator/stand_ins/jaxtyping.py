"""Takes jaxtyping's place where it is not installed. icljax uses it only in annotations."""

from jax import Array

PRNGKeyArray = Array


class Shaped:
    def __class_getitem__(cls, kind_and_shape: tuple) -> type:
        return kind_and_shape[0]


Bool = Float = Int = Real = Shaped
