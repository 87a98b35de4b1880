import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import icljax as icl
from icljax.construct import local_polynomial, relu
from icljax.model import Block, Embedding
from icljax.model._transformer import bind, layers

CASES = [(1, 1, 256, 0.3, "float64"), (2, 2, 512, 0.7, "float64"), (3, 3, 1024, 1.0, "float32")]


def uniform(n, dim, m=4, dtype=None):
    rng = np.random.default_rng(0)
    x, query = rng.uniform(-1, 1, (n, dim)), rng.uniform(-0.25, 0.25, (m, dim))
    y = np.sin(3 * x.sum(1)) + 0.3 * rng.normal(size=n)
    return icl.Prompt(*(jnp.asarray(a, dtype) for a in (x, y, query)))


def error(model, degree, bandwidth, prompt, **options):
    out = icl.predict(model, prompt, **options)
    errors = np.abs(out.mean - oracles.local_polynomial(degree, bandwidth, *oracles.arrays(prompt)))
    assert out.ok.all()
    assert (errors <= out.diagnostics.error_bound).all()
    return errors.max()


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "degree", "n", "bandwidth", "dtype"), CASES, indirect=["dtype"])
def test_at_most_50_blocks_of_the_papers_class_give_the_direct_fit(
    dim, degree, n, bandwidth, dtype
):
    model = local_polynomial(dim, degree, bandwidth, n, 3.0, dtype=dtype)
    blocks = list(layers(bind(model)))
    assert len(blocks) <= 50
    for block in blocks:
        assert [(h.kind, h.keys, h.heads) for h in block.attention] in ([], [("linear", "all", 1)])
        assert (block.skips, block.feed_forward.activation, block.feed_forward.gate) == (
            (),
            "relu",
            None,
        )
    limit = 1e-5 if dtype == np.float64 else 1e-4
    assert error(model, degree, bandwidth, uniform(n, dim, dtype=dtype), fast=False) < limit


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"attention": "relu", "products": "gated"}, 1e-7),
        ({"attention": "softmax"}, 1e-6),
        ({"attention": "softmax", "solver": "chebyshev"}, 1e-6),
    ],
)
def test_the_variants(options, limit, x64, strict):
    model = local_polynomial(2, 1, [0.7, 0.9], 128, 3.0, **options)
    assert error(model, 1, np.array([0.7, 0.9]), uniform(128, 2)) < limit


@pytest.mark.parametrize("solver", ["gd", "chebyshev"])
def test_each_layer_is_a_step_on_the_weighted_monomials(solver, x64):
    x, y, query = oracles.arrays(prompt := uniform(20, 2, m=1))
    options = {"solver": solver, "products": "gated", "spectrum": (0.125, 2), "density": 0.5}
    model = local_polynomial(2, 2, 1.0, 20, 3.0, tolerance=0.01, **options)
    trace, (features, labels) = (
        icl.trace(model, prompt),
        oracles.local_design(2, 1.0, x, y, query[0]),
    )
    helpers.close((trace["f"][4, 0, :-1], trace["r"][4, 0, :-1, 0]), (features, labels / 3), 1e-12)
    steps = model.depth - 5
    schedule = (
        [(2 / 2.125, 0)] * steps if solver == "gd" else oracles.chebyshev_schedule(0.125, 2, steps)
    )
    expected = [*oracles.descent_iterates(features, labels / 3, 0, 2 * np.eye(6), schedule)]
    helpers.close(trace["w"][5:-1, 0, -1], np.array(expected), 1e-10)


def test_gradient_descent_needs_a_depth_linear_in_the_digits(x64):
    models = [
        local_polynomial(1, 1, 0.3, 256, 3.0, solver="gd", tolerance=t, derivatives=False)
        for t in (1e-3, 1e-5, 1e-7)
    ]
    first, second = np.diff([model.depth for model in models])
    assert first == pytest.approx(second, abs=2)
    errors = [error(model, 1, 0.3, uniform(256, 1, m=1)) for model in models[::2]]
    assert errors[1] < min(1e-6, errors[0] / 100)


def test_flags():
    x = np.append(np.linspace(0, 1, 9), [3, 5, 5.1, 5.2, 9])
    y, query = np.where(x == 5.1, 2.0, 0.5), [0.5, 2, 3, 5.1]
    model = local_polynomial(1, 1, 0.5, 13, 1.0, products="gated")
    out = icl.predict(model, icl.Prompt(x, y, query, mask=x < 9))
    flags = [out.ok, out.diagnostics.empty, out.diagnostics.thin, out.diagnostics.out_of_range]
    assert np.array_equal(flags, np.eye(4))
    assert icl.predict(model, icl.Prompt(x, y, query, mask=x < 10)).diagnostics.out_of_range.all()


def test_a_clipped_prediction_is_flagged():
    x, model = np.linspace(0, 1, 9), local_polynomial(1, 1, 4.0, 13, 1.0, products="gated")
    out = icl.predict(model, icl.Prompt(x, x, [1, 1.5]))
    helpers.close(out.mean, 1, 1e-4)
    assert out.diagnostics.out_of_range.tolist() == [False, True]


def test_descent_is_flagged_when_clipping_hides_its_divergence():
    model = local_polynomial(1, 0, 0.1, 16, 1.0, solver="gd", products="gated")
    out = icl.predict(model, icl.Prompt(np.zeros(16), np.full(16, 0.5), [0]))
    assert out.diagnostics.diverged[0]


@pytest.mark.parametrize("levels", [1, 4])
def test_relu_products(levels, x64):
    r = icl.Registers(x=2, y=1, one=1, scratch=2, out=1)
    a, b = r.x @ np.eye(2)[:, :1], r.x @ np.eye(2)[:, 1:]
    units = relu.product(a, b, r.out, r.scratch, r.one, levels)
    model = icl.Transformer(r, Embedding(2), [Block(feed_forward=u.layer()) for u in units], r.out)
    points = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    trace = icl.trace(model, icl.Prompt([[0, 0]], [0], points))
    worst = np.abs(trace["out"][-1, :, -1, 0] - points.prod(1)).max()
    assert 0.5 < worst / (16.0**-levels / 4) <= 1
    helpers.close(trace["scratch"][-1], 0, 1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 30, "degree": 12}, r"11,058,116,888 monomials.*needs about \S+ GB"),
        ({"max_context": 10**13}, "needs about"),
        ({"attention": "softmax"}, "float64"),
        ({"bandwidth": 0}, "bandwidth must be positive"),
        ({"tolerance": 2}, "tolerance must lie"),
        ({"spectrum": (1, 2)}, "takes no spectrum"),
        ({"degree": 9, "solver": "gd"}, "whitening"),
    ],
)
def test_refusals_give_the_reason(change, message):
    with pytest.raises(ValueError, match=message):
        local_polynomial(
            **{"dim": 2, "degree": 1, "bandwidth": 1, "max_context": 9, "bound": 1} | change
        )


@pytest.mark.slow
def test_the_bandwidth_trains():
    def build(log_bandwidth):
        return local_polynomial(
            1, 0, jnp.exp(log_bandwidth), 32, 4.0, products="gated", tolerance=1e-2
        )

    prior, options = icl.priors.Holder(1, 0.1), {"devices": jax.devices()[:1], "loss": "risk"}
    run = icl.pretrain(helpers.KEY, 0.0, prior, 200, 2, 32, 4, build=build, **options)
    assert run.params < -0.5
    assert run.losses[-50:].mean() < run.losses[:20].mean() / 1.5
