"""A user's class keeps its fields under JAX and in a file."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import helpers
import jax
import jax.numpy as jnp
import parts
import pytest
from parts import subclass

import icljax as icl

SAMPLES = Path(__file__).parents[1] / "samples"
each_base = pytest.mark.parametrize(
    "base",
    [
        icl.kernels.Kernel,
        icl.heads.Head,
        icl.model.Target,
        icl.construct.solvers.GPSolver,
        icl.priors.Prior,
        icl.Prediction,
    ],
)


@each_base
def test_integers_booleans_and_text_are_structure(base):
    fields = {
        "degree": (int, 2),
        "odd": (bool, True),
        "link": (str, "log"),
        "powers": (tuple[int, ...], (1, 3)),
        "most": (int | None, 4),
        "side": (Literal["left", "right"], "left"),
        "postponed": ("tuple[int, int] | None", (5, 6)),
    }
    kind = subclass(base, {"gain": float} | {name: a for name, (a, _) in fields.items()})
    values = [value for _, value in fields.values()]

    def gain(part):
        assert repr([getattr(part, name) for name in fields]) == repr(values)
        return part.gain**part.degree

    slopes = jax.jit(jax.vmap(jax.grad(gain)))(kind(jnp.array([1.0, 3.0]), *values))
    helpers.close(jax.tree.leaves(slopes), [jnp.array([2.0, 6.0])], 0)


def test_a_kernel_with_a_degree_runs_and_saves_as_it_was_written():
    class Series(icl.kernels.Kernel):
        scale: float = 1.0
        terms: int = 3
        constant: bool = False

        def evaluate(self, a, b):
            powers = range(0 if self.constant else 1, self.terms + 1)
            return sum((self.scale * jnp.sum(a * b)) ** power for power in powers)

    icl.save("model", icl.construct.gp(Series(), 0.3, 1, 6, solver="cg"))
    kernel = icl.load("model").tied["kernel"]
    value, slope = jax.jit(jax.value_and_grad(lambda k: k([-1.0], [2.0])[0, 0]))(kernel)
    assert (value, slope.scale, slope.terms) == (-2 + 4 - 8, -2 + 8 - 24, 3)


def test_a_file_that_holds_such_fields_as_arrays_opens():
    kernel = icl.load(SAMPLES / "model-v1-integers.safetensors").tied["kernel"]
    assert repr((kernel.degree, kernel.columns)) == "(3, (1, 0))"
    assert kernel.replace(variance=2.0)([[1.0, 1.0]])[0, 0] == 54


@each_base
def test_an_attribute_that_is_no_field_is_refused(base):
    def derive(self):
        object.__setattr__(self, "rate", 1 / self.gain)

    kind = subclass(base, {"gain": float}, rate=1.0, __post_init__=derive)
    for made in (kind, subclass(kind, {})):
        with pytest.raises(ValueError, match=r"Mine sets rate .* Compute it in a property"):
            made(4.0)


def test_a_constructor_may_convert_fields_and_read_a_cached_property():
    class Rate(icl.kernels.Kernel):
        scale: float

        def __init__(self, scale):
            object.__setattr__(self, "scale", float(scale))
            assert self.rate > 0

        @functools.cached_property
        def rate(self):
            return 1 / self.scale

    assert jax.jit(jax.grad(lambda kernel: kernel.rate))(Rate("2")).scale == -0.25


@each_base
@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Callable, jnp.tanh, "icljax.static"),
        (object, "log", "icljax.static"),
        (object, True, "icljax.static"),
        (tuple, (1, 2), r"tuple\[int, ...\]"),
        (int, 0.5, "annotate it as float"),
        (list[int], [0, 1], "Give a number or a tuple"),
    ],
)
def test_a_value_that_would_not_survive_is_refused(base, annotation, value, message):
    with pytest.raises(ValueError, match=f"Mine.option .*{message}"):
        subclass(base, {"option": annotation})(value)


def test_a_kernel_may_hold_a_kernel_or_a_tuple_of_weights():
    kind = subclass(icl.kernels.Kernel, {"inner": Callable, "weights": tuple})
    assert jax.tree.leaves(kind(parts.Cauchy(3.0), (0.5, 2.0))) == [3.0, 0.5, 2.0]


def test_a_class_of_numbers_can_serve_as_a_mask():
    class Pair(icl.kernels.Kernel):
        first: float = 1.0
        second: jax.Array = 1.0

    assert jax.tree.leaves(Pair(True, False)) == [True, False]
    assert jax.tree.leaves(Pair().replace(second="slow")) == [1.0, "slow"]


def test_a_field_that_is_declared_again_keeps_its_check():
    class Wide(icl.kernels.RBF):
        lengthscale: float = 2.0

    assert Wide().lengthscale.shape == ()
    with pytest.raises(ValueError, match="lengthscale"):
        Wide(-1.0)
