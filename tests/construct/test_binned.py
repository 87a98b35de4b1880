import helpers
import numpy as np
import oracles
import pytest
from scipy import special

import icljax as icl
from icljax.construct import binned, gp
from icljax.kernels import RBF, Linear

EDGES = np.linspace(-3, 3, 257)


def test_the_closed_form_head_is_the_density_at_the_midpoints(x64, strict):
    prompt, edges = helpers.prompt(), 3 * np.linspace(-1, 1.1, 40) ** 3
    mean, variance = oracles.gp(oracles.rbf(), 0.3, *oracles.arrays(prompt))
    middles = (edges[1:] + edges[:-1]) / 2
    logits = -((middles - mean[:, None]) ** 2) / (2 * variance[:, None]) + np.log(np.diff(edges))
    out = icl.predict(binned(gp(RBF(), 0.3, 2, 200, 12), edges), prompt)
    helpers.close(out.masses, special.softmax(logits, axis=1), 1e-10)
    assert out.ok.all()


def test_the_relu_weights_converge_to_the_natural_parameters(x64):
    mean, variance = (
        a.ravel() for a in np.meshgrid(np.linspace(-3, 3, 31), np.geomspace(0.04, 1.04, 29))
    )
    errors = []
    for width in (100, 3200):
        net = binned(gp(RBF(), 0.2, 1, 4, 4), EDGES, width).head.network
        units = np.maximum(np.column_stack([mean, variance]) @ net.hidden + net.bias[None], 0)
        first, second = (units @ net.output + net.offset[None]).T
        assert units.shape[1] == width
        errors.append(np.abs([-first / second / 2 - mean, -0.5 / second / variance - 1]).max())
    assert errors[1] < errors[0] / 32


@pytest.mark.slow
def test_a_wide_head_stays_in_float32(x64, strict):
    dtype = np.float32
    prompt, model = helpers.prompt(dtype=dtype), gp(RBF(), 0.2, 2, 16, 12, dtype=dtype)
    out, limit = (icl.predict(binned(model, EDGES, w), prompt) for w in (1024, None))
    assert out.logits.dtype == dtype
    assert 0 < icl.analysis.bin_total_variation(limit, out).max() < 3e-3


@pytest.mark.parametrize("width", [None, 64])
def test_a_mean_beyond_the_bins_is_flagged(width):
    model = binned(gp(RBF(), 0.2, 1, 16, 2), EDGES, width)
    out = icl.predict(model, icl.Prompt([0, 9], [1, 20], [0, 9]))
    assert out.ok.tolist() == [True, False]
    assert out.diagnostics.error_bound.shape == (2,)


def test_refusals():
    with pytest.raises(ValueError, match="Pass max_variance"):
        binned(gp(Linear(), 0.2, 1, 4, spectrum=(1, 2)), EDGES, 16)
    with pytest.raises(ValueError, match="from construct"):
        binned(helpers.standard(), EDGES)


@pytest.mark.parametrize(("noise", "ok"), [(0.05, [True, True]), (0.002, [False, True])])
def test_float32_rounding_in_the_head_is_flagged_near_the_context_at_small_noise(noise, ok):
    model, prompt = gp(RBF(0.8), noise, 1, 32, 3), icl.Prompt([0, 0.5, 1.5], [1, 2, -1], [2.2, 4])
    out, limit = (icl.predict(binned(model, EDGES, width), prompt) for width in (1024, None))
    assert out.ok.tolist() == ok
    assert (icl.analysis.bin_total_variation(limit, out)[np.array(ok)] < 0.02).all()


def test_the_error_bound_covers_the_truncation():
    prompt = icl.Prompt([0, 0.5, 1.5], [1, 2, -1], [0.5])
    out = icl.predict(binned(gp(RBF(0.8), 0.2, 1, 32, 3), EDGES / 2), prompt)
    mean, _ = oracles.gp(oracles.rbf(0.8), 0.2, *oracles.arrays(prompt))
    assert 0.3 < abs(out.mean - mean) <= out.diagnostics.error_bound
