"""Programs compiled for H100s that are not there. `make test-accelerator` installs the compiler."""

import importlib
import importlib.util
from pathlib import Path

import helpers
import jax
import pytest
from jax.sharding import SingleDeviceSharding

import icljax as icl
from icljax._core import hardware

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="run by make test-accelerator"
)
SMALL = {"width": 256, "depth": 2, "heads": 4}


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("accelerator.h100")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("context", [255, 256, (128, 257)])
def test_cudnn_attends_forwards_and_backwards(h100, context, causal):
    text = h100.programs(2, context, SMALL | {"causal": causal})["step"]().as_text()
    assert '__cudnn$fmhaSoftmax"' in text
    assert "__cudnn$fmhaSoftmaxBackward" in text


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_gives_an_equivalent_kernel(h100, causal):
    model = helpers.standard(fused=True, causal=causal).replace(bfloat16=True)
    (chip,) = h100.h100s(1)
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=SingleDeviceSharding(chip)),
        (model, helpers.padded(helpers.prompt(200))),
    )
    with hardware.using(devices=(chip,)):
        program = jax.jit(icl.analysis.equivalent_kernel).lower(*shapes).compile()
    assert "__cudnn$fmhaSoftmaxBackward" in program.as_text()


def test_float32_has_no_kernel(h100):
    assert "fmha" not in h100.programs(1, 256, SMALL, bfloat16=False)["step"]().as_text()


@pytest.mark.parametrize(("chips", "context", "most"), [(64, 1024, 2), (4, 4096, 7)])
def test_the_large_model_fits_and_is_never_whole(h100, chips, context, most):
    found = h100.measure({"chips": chips, "context": context})
    assert found["evaluation_gb"] <= found["step_gb"] <= most
    matrix, largest = h100.LARGE["width"] * h100.LARGE["hidden"], found["largest"]
    assert largest["all-gather"] <= matrix
    assert largest["all-reduce"] < matrix // 100
    assert 0 < largest["reduce-scatter"] <= matrix
