"""A user's class keeps its fields under JAX and in a file, and is never taken for a namesake."""

import functools
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import helpers
import jax
import jax.numpy as jnp
import parts
import pytest

import icljax as icl
from icljax._core import registry

SAMPLES = Path(__file__).parent / "samples"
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


def subclass(base, annotations, **attributes):
    return type("Mine", (base,), attributes | {"__annotations__": annotations})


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


SOURCE = """
import icljax as icl
class Mine(icl.kernels.Kernel{tag}):
    def evaluate(self, a, b):
        return {gain} * (a * b).sum()
def squash(units):
    return {gain} * units
"""


@pytest.fixture
def define(monkeypatch):
    """Runs SOURCE as a module or a script, as if in a new process."""
    ours = {tag: kind for tag, kind in registry.TYPES.items() if registry.is_ours(kind)}

    def run(name, gain=1, file="script.py", tag=""):
        monkeypatch.setattr(registry, "TYPES", dict(ours))
        monkeypatch.setattr(sys.modules["__main__"], "__file__", file, raising=False)
        Path(file).write_text(SOURCE.format(gain=gain, tag=tag and f", tag={tag!r}"))
        return types.SimpleNamespace(**runpy.run_path(file, run_name=name))

    return run


def gp(kernel):
    return icl.construct.gp(kernel, 0.3, 1, 6, solver="cg")


@pytest.mark.parametrize("other", ["b", "b.a", "__main__"])
def test_a_namesake_is_refused_until_it_claims_the_name(define, other):
    icl.save("model", gp(define("a").Mine()))
    define(other, gain=2)
    with pytest.raises(ValueError, match=f"Mine, from a, .* now {other}.Mine, .*tag='a:Mine'"):
        icl.load("model")
    icl.save("newer", gp(define(other).Mine()))
    moved = define(other, tag="a:Mine").Mine
    assert [type(icl.load(path).tied["kernel"]) for path in ("model", "newer")] == [moved] * 2


@pytest.mark.parametrize(
    ("saved", "loaded"), [("__main__", "__main__"), ("__main__", "b"), ("a", "__main__")]
)
def test_a_script_is_known_under_either_of_its_names(define, saved, loaded):
    old = define(saved, file="a.py")
    icl.save("model", gp(old.Mine()))
    icl.save("network", helpers.standard(depth=1, activation=old.squash))
    new = define(loaded, file="a.py")
    assert type(icl.load("model").tied["kernel"]) is new.Mine
    assert icl.load("network", functions=new.squash).blocks[0].feed_forward.activation is new.squash


def test_a_function_of_another_module_must_be_vouched_for(define):
    old, new = define("a").squash, define("b", gain=2).squash
    icl.save("model", helpers.standard(depth=1, activation=old))
    with pytest.raises(ValueError, match=r"uses a.squash, but it was given b.squash"):
        icl.load("model", functions=new)
    with pytest.raises(ValueError, match="Two different functions called squash"):
        icl.load("model", functions=[new, old])
    assert icl.load("model", functions={"squash": new}).blocks[0].feed_forward.activation is new


def test_two_classes_of_one_name_cannot_share_a_file(define):
    with pytest.raises(ValueError, match="Two different classes are both called a:Mine"):
        icl.save("model", gp(define("a").Mine() + define("a", gain=2).Mine()))


def test_a_checkpoint_refuses_a_namesake(define):
    model = icl.construct.least_squares(1, 1)
    model = model.replace(tied=model.tied | {"kernel": define("a").Mine()})
    small = {"batch_size": 2, "context": 2, "queries": 1, "devices": jax.devices()[:1]}
    icl.pretrain(helpers.KEY, model, icl.priors.Linear(1), 1, checkpoint_dir="run", **small)
    define("b", gain=2)
    with pytest.raises(ValueError, match="class Mine, from a, which has not been defined"):
        icl.train.load_checkpoint("run")


def test_a_class_of_numbers_can_serve_as_a_mask():
    class Pair(icl.kernels.Kernel):
        first: float = 1.0
        second: jax.Array = 1.0

    assert jax.tree.leaves(Pair(True, False)) == [True, False]
    assert jax.tree.leaves(Pair().replace(second="slow")) == [1.0, "slow"]
