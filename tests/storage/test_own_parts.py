"""A model with a user's classes and functions can be saved and loaded."""

import functools
import subprocess
import sys

import helpers
import jax
import jax.numpy as jnp
import parts
import pytest

import icljax as icl


def test_a_partial_must_be_passed_again_as_it_was():
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.5)
    icl.save("model", helpers.standard(activation=leaky))
    with pytest.raises(ValueError, match=r"partial\(leaky_relu, negative_slope=0.5\)"):
        icl.load("model", functions=jax.nn.leaky_relu)
    assert icl.load("model", functions=leaky).blocks[0].feed_forward.activation is leaky


@pytest.mark.parametrize(
    "build",
    [
        helpers.CONSTRUCTIONS["gp-own"],
        lambda: helpers.standard(head=parts.LaplaceHead(powers=(1, 3))),
        lambda: parts.lasso(0.1, 2, 4),
        lambda: parts.lasso(0.1, 2, 4).replace(
            target=functools.partial(icl.reference.local_polynomial, 1, 2.0, kernel="gaussian")
        ),
    ],
)
def test_a_loaded_model_predicts_and_diagnoses_as_before(build):
    icl.save("model", model := build())
    helpers.close(*(icl.predict(m, helpers.prompt()) for m in (icl.load("model"), model)), 1e-6)


def test_functions_are_passed_again():
    def zero(prompt):
        return jnp.zeros(len(prompt.query))

    icl.save("model", model := parts.nested().replace(target=zero))
    with pytest.raises(ValueError, match="uses the function shrink"):
        icl.load("model")
    with pytest.warns(RuntimeWarning, match="target needs the function zero"):
        icl.save("model", partial := icl.load("model", functions=parts.shrink))
    assert icl.predict(partial, helpers.prompt()).diagnostics.error_bound is None
    whole = icl.load("model", functions=[parts.shrink, zero])
    assert jax.tree.structure(whole) == jax.tree.structure(model)


def test_a_file_opens_where_its_class_is_defined_and_imports_nothing():
    icl.save("model", icl.construct.gp(parts.Cauchy(3.0), 0.3, 1, 6, solver="cg"))
    script = """
import sys, pytest, icljax as icl
with pytest.raises(ValueError, match="class Cauchy, from parts, which has not been defined"):
    icl.load("model")
class Cauchy(icl.kernels.Kernel, tag="parts:Cauchy"):
    width: float
with pytest.raises(ValueError, match="has the fields scale, but the class here has width"):
    icl.load("model")
class Cauchy(icl.kernels.Kernel, tag="parts:Cauchy"):
    scale: float
    def __post_init__(self):
        raise SystemExit("loading ran the class's code")
assert icl.load("model").tied["kernel"].scale == 3 and "parts" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
