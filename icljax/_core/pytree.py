"""Frozen dataclasses that JAX sees through."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Declares a field that is hashable structure, not a leaf."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


def is_static(field: dataclasses.Field) -> bool:
    return field.metadata.get("static", False)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field)
)
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree node.

    JAX rebuilds pytrees around placeholders, axis numbers and batched arrays, so rebuilding
    skips `__init__`. That leaves `__post_init__` free to convert and check what users pass.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        children = [f.name for f in fields if not is_static(f)]
        structure = [f.name for f in fields if is_static(f)]

        def flatten(node: Any) -> tuple[list, tuple]:
            keyed = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in children]
            return keyed, tuple(getattr(node, name) for name in structure)

        def unflatten(statics: tuple, values: Any) -> Any:
            node = object.__new__(cls)
            node._set(**dict(zip(structure + children, (*statics, *values), strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _set(self, **values: Any) -> None:
        self.__dict__.update(values)


def leaf_name(path: tuple) -> str:
    """The dotted name of a leaf, such as `tied.kernel.lengthscale`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")
