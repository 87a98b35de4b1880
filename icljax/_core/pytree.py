"""Frozen dataclasses that JAX sees through."""

import contextlib
import dataclasses
import functools
import numbers
import sys
import types
import typing
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from icljax._core import registry, text
from icljax._core.types import PyTree

_Given = TypeVar("_Given")
_Held = TypeVar("_Held")


# The result stands for a value of the field's own type, as that of `dataclasses.field` does.
def static(*, default: object = dataclasses.MISSING, kw_only: bool = False) -> Any:  # noqa: ANN401
    """Declares a field of a kernel, head, target or solver that is structure, and not a leaf.

    Use it for a function, and for a number that is branched on or must never be trained. A field
    annotated `int`, `bool` or `str`, or as a tuple of those, is static without it. The value must
    be hashable. To be saved, it must be a number, a string, None, a function or a tuple of those.

    >>> class Warped(icl.kernels.Kernel):
    ...     warp: object = icl.static(default=jnp.tanh)
    ...     def evaluate(self, a, b):
    ...         return jnp.sum(self.warp(a) * self.warp(b))
    >>> print(Warped(jnp.square)([2.0]), jax.tree.leaves(Warped(jnp.square)))
    [[16.]] []
    """
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


def field(
    *,
    converter: Callable[..., object] | None = None,
    default: object = dataclasses.MISSING,
    static: bool = False,
    kw_only: bool = False,
) -> Any:  # noqa: ANN401
    """Declares a field that holds `converter(name, value)` of what the constructor is given.

    The name is for error messages. Where the default is None, None is not converted. `replace`
    converts again, so a converter must accept its own result. A `Converted` field whose conversion
    needs the other fields has no converter, and is set in `__post_init__`.
    """
    metadata = {"static": static, "converter": converter}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


class Converted(Generic[_Given, _Held]):
    """Annotates a field whose converter takes one type and gives another.

    Type checkers read both from the methods below. At run time it is just the first.
    """

    def __class_getitem__(cls, types: tuple[object, object]) -> object:
        return types[0]

    def __get__(self, node: object, kind: type) -> _Held:
        raise NotImplementedError

    def __set__(self, node: object, value: _Given) -> None:
        raise NotImplementedError


def is_static(field: dataclasses.Field) -> bool:
    return field.metadata.get("static", False)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, field, dataclasses.field)
)
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree node.

    JAX rebuilds pytrees around placeholders, axis numbers and batched arrays, so rebuilding
    skips `__init__`. That leaves converters and `__post_init__` free to check what users pass.
    """

    def __init_subclass__(cls, tag: str | None = None) -> None:
        _convert_first(cls)
        _redeclare_defaults(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        if not registry.is_ours(cls):
            _adopt(cls, fields)
        registry.register(cls, tag)
        children = [f.name for f in fields if not is_static(f)]
        structure = [f.name for f in fields if is_static(f)]

        keys, names = [jax.tree_util.GetAttrKey(name) for name in children], structure + children

        def flatten(node: Pytree) -> tuple[list, tuple]:
            statics = tuple([getattr(node, name) for name in structure])
            return [getattr(node, name) for name in children], statics

        def with_keys(node: Pytree) -> tuple[list, tuple]:
            values, statics = flatten(node)
            return list(zip(keys, values, strict=True)), statics

        def unflatten(statics: tuple, values: Iterable[PyTree]) -> Pytree:
            node = object.__new__(cls)
            node.__dict__.update(zip(names, (*statics, *values), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)

    def __post_init__(self) -> None:
        """Checks the fields against each other. Their converters have run."""

    def replace(self, **changes: object) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        return text.fields(self)

    def _set(self, **values: object) -> None:
        self.__dict__.update(values)


def _convert_first(kind: type[Pytree]) -> None:
    """Makes the fields' converters run ahead of the class's `__post_init__`.

    A field that is declared again, such as to change its default, keeps its converter.
    """
    check = getattr(kind.__post_init__, "__wrapped__", kind.__post_init__)

    @functools.cache
    def converters() -> dict[str, Callable]:
        classes = filter(dataclasses.is_dataclass, reversed(kind.__mro__))
        fields = (each for base in classes for each in dataclasses.fields(base))
        return {f.name: f.metadata["converter"] for f in fields if f.metadata.get("converter")}

    @functools.wraps(check)
    def convert_and_check(self: Pytree) -> None:
        if type(self) is kind:  # otherwise a subclass has called it, and has converted them
            for name, converter in converters().items():
                value, default = getattr(self, name), getattr(kind, name, dataclasses.MISSING)
                if value is not None or default is not None:
                    self._set(**{name: converter(name, value)})
        check(self)

    kind.__post_init__ = convert_and_check  # type: ignore[method-assign]


def _redeclare_defaults(kind: type) -> None:
    """Makes `name = value` the default of an inherited field. A dataclass would ignore it."""
    for name, old in getattr(kind, "__dataclass_fields__", {}).items():
        value = vars(kind).get(name, dataclasses.MISSING)
        is_method = hasattr(value, "__get__") and not is_static(old)
        if name not in kind.__annotations__ and value is not dataclasses.MISSING and not is_method:
            kind.__annotations__[name] = old.type
            again = dataclasses.field(default=value, kw_only=old.kw_only, metadata=old.metadata)
            setattr(kind, name, again)


def _adopt(kind: type, fields: tuple[dataclasses.Field, ...]) -> None:
    """Makes sure that a user's class means the same after JAX or a file has rebuilt it.

    Only its fields are carried over, and every leaf becomes an array of floats. So fields of whole
    numbers and text are made static, and the constructor refuses whatever else would be lost.
    """
    ours = next(base for base in kind.__mro__ if registry.is_ours(base))
    inherited = {f.name: f for f in dataclasses.fields(ours)} if ours is not Pytree else {}
    own = [field for field in fields if field is not inherited.get(field.name)]
    for field in own:
        name, harmless = field.name, is_static(field) and field.default is not dataclasses.MISSING
        if name not in inherited and hasattr(ours, name) and not harmless:
            raise ValueError(
                f"In {kind.__name__}, the annotation makes {name} a field, but it is an attribute "
                f"of {ours.__name__}. Set it with no annotation, or give the field another name."
            )
        if not is_static(field) and _is_discrete(_annotation(kind, field)):
            field.metadata = types.MappingProxyType(
                {**field.metadata, "static": True, "discrete": True}
            )
    construct: Callable = kind.__init__  # type: ignore[misc]

    @functools.wraps(construct)
    def checked(self: Pytree, *arguments: object, **keywords: object) -> None:
        construct(self, *arguments, **keywords)
        if type(self) is kind:  # otherwise a subclass's constructor is still running
            _check_attributes(self, fields)
            for field in own:
                _check_value(kind, field, getattr(self, field.name))

    kind.__init__ = checked  # type: ignore[misc]


def _annotation(kind: type, field: dataclasses.Field) -> object:
    """The field's type, which `from __future__ import annotations` leaves as text."""
    if isinstance(field.type, str):
        holder = types.SimpleNamespace(__annotations__={"type": field.type})
        names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        with contextlib.suppress(Exception):  # such as a name that only a type checker imports
            return typing.get_type_hints(holder, names)["type"]
    return field.type


def _is_discrete(annotation: object) -> bool:
    """Whether it allows only whole numbers, booleans and text, alone or in a sequence."""
    origin = typing.get_origin(annotation)
    if origin in (tuple, list, Sequence, typing.Union, types.UnionType):
        parts = [p for p in typing.get_args(annotation) if p not in (..., types.NoneType)]
        return bool(parts) and all(map(_is_discrete, parts))
    if origin is Literal:
        return all(isinstance(option, int | str | None) for option in typing.get_args(annotation))
    return annotation in (int, bool, str)


def _check_attributes(node: Pytree, fields: tuple[dataclasses.Field, ...]) -> None:
    kind = type(node)
    for name in sorted(vars(node).keys() - {field.name for field in fields}):
        if not isinstance(getattr(kind, name, None), functools.cached_property):
            raise ValueError(
                f"{kind.__name__} sets {name} as it is made, but {name} is not a field, so jit, "
                "grad and save would lose it. Compute it in a property, or declare it as a field."
            )


def _check_value(kind: type, field: dataclasses.Field, value: object) -> None:
    name = f"{kind.__name__}.{field.name}"
    parts = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, Pytree))

    def holds(kinds: type | types.UnionType) -> bool:
        return any(isinstance(part, kinds) for part in parts)

    # In the place of a number, a flag or a label makes a mask, as `trainable=` and optax take.
    numeric = _annotation(kind, field) in (float, jax.Array) or hasattr(field.type, "array_type")
    whole = all(isinstance(part, numbers.Integral | np.bool_ | str) for part in parts)
    if field.metadata.get("discrete") and not whole:
        raise ValueError(
            f"{name} is static, as its annotation allows only integers, booleans or text, but it "
            f"is {text.brief(value)}. To trace or train it, annotate it as float or jax.Array."
        )
    if is_static(field):
        if not isinstance(value, Hashable) or holds(jax.Array | np.ndarray):
            raise ValueError(
                f"{name} is static, so it must be hashable, but it is a {type(value).__name__}. "
                "Give a number or a tuple."
            )
    elif (holds(str | bool) and not numeric) or any(
        callable(p) and not isinstance(p, Pytree) for p in parts
    ):
        raise ValueError(
            f"{name} is not a number, so it cannot be a leaf. Declare it with icljax.static()."
        )
    elif _annotation(kind, field) in (tuple, list, Sequence) and holds(int):
        raise ValueError(
            f"{name} holds integers, which would become floats. Annotate it as tuple[int, ...] to "
            "keep them, or as tuple[float, ...] to train them."
        )


def leaf_name(path: tuple) -> str:
    """The dotted name of a leaf, such as `tied.kernel.lengthscale`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")
