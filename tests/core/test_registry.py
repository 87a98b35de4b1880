"""A user's class in a file is never taken for another of the same name."""

import runpy
import sys
import types
from pathlib import Path

import helpers
import jax
import pytest

import icljax as icl
from icljax._core import registry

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
