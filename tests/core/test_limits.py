"""The memory that large jobs take, and the refusal of those that cannot finish."""

import functools

import helpers
import jax
import jax.numpy as jnp
import pytest

import icljax as icl
from icljax import construct, reference
from icljax._core import cost, hardware, limits
from icljax.kernels import RBF, Linear, Matern


def shaped(n, m, dim):
    shapes = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((n, dim), (n,), (m, dim)))
    return jax.tree.structure(helpers.prompt()).unflatten(shapes)


def predicts(build):
    return lambda prompt: icl.predict(build(), prompt)


def slope(prompt):
    return jax.grad(lambda kernel: reference.gp(kernel, 0.2, prompt).mean.sum())(Matern())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape", "megabytes"),
    [
        (
            predicts(lambda: construct.local_polynomial(1, 2, 0.3, 20_000, 3.0)),
            (20_000, 32, 1),
            300,
        ),
        (predicts(lambda: construct.least_squares(20, 8)), (100_000, 1000, 20), 150),
        (predicts(lambda: construct.gp(RBF(), 0.2, 2, 16, 20_000)), (20_000, 1000, 2), 500),
        (predicts(lambda: construct.gp(Matern(), 0.2, 64, 16, 4000)), (4000, 32, 64), 500),
        (predicts(helpers.standard), (20_000, 1000, 2), 100),
        (slope, (2000, 32, 64), 1000),
        (reference.least_squares, (100_000, 10_000, 20), 150),
        (lambda p: reference.lasso(0.1, p), (100_000, 10_000, 20), 150),
        (lambda p: reference.gp(Linear(), 0.2, p), (100_000, 10_000, 20), 100),
        (lambda p: reference.cross_validation_error(2, 0.3, p), (20_000, 1, 2), 20),
    ],
    ids="local descent gp wide-gp standard slope exact lasso linear-gp folds".split(),  # noqa: SIM905
)
def test_memory(function, shape, megabytes):
    compiled = jax.jit(function).lower(shaped(*shape)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < megabytes * 1e6


def zeros(n, m=1):
    return icl.Prompt(jnp.zeros((n, 2)), jnp.zeros(n), jnp.zeros((m, 2)))


def own(q, k, v, mask):
    return mask @ v


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: icl.init(helpers.KEY, 2, depth=10**7), "10,000,000 separate layers"),
        (lambda: icl.init(helpers.KEY, 2, depth=10**7, loop=True), "needs about 5,242 GB"),
        (lambda: icl.init(helpers.KEY, 2, width=10**6), "width=1000000.* needs about 192,000 GB"),
        (lambda: construct.gp(RBF(), 0.2, 2, 10**12, 9), "layers, and the limit"),
        (lambda: construct.least_squares(2, 10**12), "layers, and the limit"),
        (lambda: icl.untie(construct.least_squares(2, 10**6)), "separate layers"),
        (lambda: icl.predict(helpers.standard(attention=own), zeros(10**6)), "needs about"),
        (
            lambda: icl.trace(construct.gp(RBF(), 0.2, 2, 118, 9), zeros(6400, 160)),
            "A trace of 118",
        ),
        (lambda: reference.gp(RBF(), 0.2, zeros(10**6)), "1,000,000 points .* about 12,000 GB"),
        (lambda: reference.cross_validation_error(1, 1.0, zeros(3 * 10**6)), "the limit is"),
        (lambda: RBF()(jnp.zeros(10**6)), "kernel matrix .* 4,000 GB"),
    ],
)
def test_a_job_that_cannot_finish_is_refused_with_the_estimate(job, message):
    with pytest.raises(ValueError, match=message):
        job()


def test_the_limits_can_be_lifted(monkeypatch):
    monkeypatch.setenv("ICLJAX_NO_LIMITS", "1")
    assert jax.eval_shape(RBF(), jnp.zeros(10**6)).shape == (10**6, 10**6)


def chebyshev(depth, n):
    return construct.gp(RBF(), 0.2, 2, depth, n)


def only_feed_forward(depth):
    r = icl.Registers(x=2, y=1, wide=1000)
    step = icl.model.FeedForward((r.wide + r.x[0]) @ jnp.ones((1000, 1000)), r.wide)
    loop = icl.model.Loop(icl.model.Block(feed_forward=step), depth)
    return icl.Transformer(r, icl.model.Embedding(2), loop, r.wide[0])


def encoded(n):
    return jax.eval_shape(icl.encode, helpers.standard(), zeros(n))


EXACT = functools.partial(reference.gp, RBF(), 0.2)
TOO_MUCH_WORK = {
    "rows": lambda: icl.predict(chebyshev(2000, 10**5), zeros(10**5)),
    "depth": lambda: icl.predict(chebyshev(10**6, 1000), zeros(1000)),
    "queries": lambda: icl.predict(chebyshev(1000, 1000), zeros(1000, 10**5)),
    "linear": lambda: icl.predict(construct.least_squares(2, 10**6), zeros(10**6)),
    "softmax": lambda: icl.predict(helpers.standard(), zeros(10**6)),
    "feed-forward": lambda: icl.predict(only_feed_forward(10**6), zeros(1, 100)),
    "plain": lambda: icl.predict(chebyshev(1000, 1000), zeros(1000, 1000), fast=False),
    "under-jit": lambda: jax.jit(icl.predict)(chebyshev(10**6, 1000), zeros(1000)),
    "encode": lambda: icl.encode(helpers.standard(), zeros(10**6)),
    "later-queries": lambda: jax.eval_shape(
        lambda kept: kept.predict(jnp.zeros((10**7, 2))), encoded(30_000)
    ),
    "prefixes": lambda: icl.predict_prefixes(chebyshev(1000, 1000), zeros(1000)),
    "prefixes-of-a-function": lambda: icl.predict_prefixes(lambda p: EXACT(p), zeros(5000)),
    "trace": lambda: icl.trace(helpers.standard(), zeros(30_000)),
    "streams": lambda: jax.jit(icl.trace)(helpers.standard(), zeros(10**6)),
    "edit": lambda: icl.predict(chebyshev(99, 10**5), zeros(10**5), edit=lambda *_: {}),
    "neighbours": lambda: reference.nearest_neighbors(3, zeros(3 * 10**6, 3 * 10**6)),
    "local": lambda: reference.local_polynomial(4, 1.0, zeros(250_000, 250_000)),
    "bandwidths": lambda: reference.cross_validated_bandwidth(1, [1.0] * 1000, zeros(50_000)),
    "attention": lambda: icl.attention.softmax(*[jnp.zeros((10**6, 2))] * 3),
    "evaluate": lambda: icl.evaluate(
        helpers.KEY, chebyshev(1000, 1000), icl.priors.Linear(2), 10**5, 1000
    ),
    "one-step": lambda: icl.pretrain(
        helpers.KEY, construct.least_squares(2, 1000), icl.priors.Linear(2), 1, 10**6, 10**4
    ),
}


@pytest.fixture
def on_a_large_cpu(monkeypatch):
    """So that the work decides, and not the memory or the accelerator that happens to be here."""
    monkeypatch.setattr(limits, "_memory", lambda: 2**40)
    monkeypatch.setattr(hardware, "device", lambda: jax.devices("cpu")[0])


@pytest.mark.parametrize("job", TOO_MUCH_WORK.values(), ids=TOO_MUCH_WORK)
def test_the_whole_job_is_counted(job, on_a_large_cpu):
    with pytest.raises(ValueError, match=r"takes \d\.\de\d+ operations, and the limit is"):
        job()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: chebyshev(16, 20_000), (20_000, 100, 2)),
        (lambda: construct.gp(RBF(), 0.2, 4, 26, 5120, solver="newton_schulz"), (5120, 1024, 4)),
        (lambda: helpers.standard(depth=1), (10**6, 100, 2)),  # the context's rows are never read
    ],
)
def test_what_two_cores_do_in_minutes_is_not_refused(build, shape, on_a_large_cpu):
    assert jax.eval_shape(icl.predict, build(), shaped(*shape)).mean.shape == (shape[1],)


def test_a_job_large_enough_to_be_checked_gives_the_same_answer(monkeypatch):
    model, prompt = construct.least_squares(2, 3), helpers.prompt()
    expected = icl.predict(model, prompt).mean
    monkeypatch.setattr(limits, "_call_if_small", lambda *_: None)
    helpers.close(icl.predict(model, prompt).mean, expected, 1e-6)
    monkeypatch.setattr(limits, "_memory", lambda: 400)  # more than any one array
    with pytest.raises(ValueError, match="3 layers on 12 points and 3 queries needs about"):
        icl.predict(model, prompt)


def test_the_count_multiplies_nested_loops_and_takes_only_the_part_that_is_read():
    def inner(a, index):
        return a.at[index].set(a[index] @ a), None

    def twice_nested(a):
        def outer(a, _):
            return jax.lax.scan(inner, a, jnp.arange(7))[0], None

        return jax.lax.scan(outer, a, length=5)[0]

    found = cost.of(jax.make_jaxpr(twice_nested)(jax.ShapeDtypeStruct((1000, 1000), "f")).jaxpr)
    assert found.operations == pytest.approx(5 * 7 * (2 + 64) * 1000**2, rel=0.01)
    assert found.bytes == 4 * 1000**2


def test_the_limits_are_those_of_the_default_device():
    """The scikit-learn adapters choose the CPU in this way on a TPU's host."""
    cpus = jax.devices("cpu")
    for chosen, expected in (("cpu", cpus[0]), (cpus[-1], cpus[-1])):
        with jax.default_device(chosen):
            assert hardware.device() == expected
