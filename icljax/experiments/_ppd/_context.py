"""Generalisation to contexts longer than any in training, in 8 and 16 dimensions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, construct, heads
from icljax._core.numerics import cast
from icljax.experiments._figures import plot
from icljax.experiments._ppd import _published as published
from icljax.experiments._ppd import _shared
from icljax.experiments._ppd._cost import cost
from icljax.experiments._ppd._shared import Exam
from icljax.experiments._report import Report, Row, where
from icljax.experiments._tasks import predictions

SHORTEST = 64
# The options of `construct.gp`, and the recipe for `_shared.train`.
D8_MODELS: dict[str, tuple[dict, tuple]] = {
    "unnormalised": ({"solver": "richardson", "attention": "kernel"}, ("learnable", 0.03)),
    "normalised": ({"solver": "richardson", "self_weight": False}, ("learnable", 0.03)),
    "ours": ({}, ("theory", 0.002)),
}
D16_MODELS: dict[int, tuple[dict, tuple]] = {
    8: ({}, ("gains", 0.01)),
    16: ({}, ("gains", 0.004)),
    32: ({}, ("theory", 0.002)),
}


class Config(_shared.Config):
    d8_models: tuple[str, ...] = tuple(D8_MODELS)
    d8_sizes: tuple[int, ...] = published.D8_SIZES
    depths: tuple[int, ...] = (32, 16, 8)
    longest: tuple[int, ...] = (128, 256, 512)
    d16_sizes: tuple[int, ...] = (*published.D16_SIZES, 1024)
    wide_depths: tuple[int, ...] = (12, 14)  # of Newton–Schulz
    wide_context: int = 960


PRESETS = {
    "smoke": Config(2, 2, 4, ("ours",), (100,), (16,), (256,), (64,), (12,), 64),
    "cpu": Config(600, 4, 256),
    "paper": Config(100_000, 128, 8192, checkpoints=True),
}


def run(key: Array, config: Config, report: Report) -> None:
    train_key, test_key, range_key = jax.random.split(key, 3)
    # The labels are N(0, 1 + noise²) in any dimension.
    edges = jnp.linspace(*_shared.label_range(range_key, _shared.rbf_prior(16)), _shared.BINS + 1)

    def exams(dim: int, sizes: tuple[int, ...]) -> dict[int, Exam]:
        prior = _shared.rbf_prior(dim)
        return {n: _shared.exam_at(test_key, prior, n, config.tasks, 16) for n in sizes}

    def trained(name: str, dim: int, depth: int, longest: int, choice: tuple) -> tuple:
        prior, context, (options, recipe) = _shared.rbf_prior(dim), (SHORTEST, longest), choice
        model = construct.gp(prior.kernel, prior.noise, dim, depth, longest, **options)
        return _shared.train(train_key, model, prior, context, recipe, config, report, name)

    def add(table: str, labels: Row, model: icl.Transformer, exam: Exam) -> None:
        found = _shared.binned_scores(model, edges, exam)
        found["crps_above_exact"] = found["crps"] - exam.exact.crps(exam.tasks.target).mean(1)
        report.add(table, labels | cost(model, labels["n"]), found)

    sizes = exams(16, config.d16_sizes)
    for depth, longest in itertools.product(config.depths, config.longest):
        model, seconds = trained(f"d16-{depth}-{longest}", 16, depth, longest, D16_MODELS[depth])
        if (depth, longest) == (32, 256):
            report.save("gp-d16", model)
        for n, exam in sizes.items():
            theirs = published.at(published.D16_SIZES, published.D16.get((depth, longest)), n)
            labels = {"depth": depth, "longest": longest, "n": n, "seconds": seconds}
            if theirs is not None or longest == 256:
                add("d16", labels | {"published_ln_bin_tv": theirs}, model, exam)
    untrained(sizes, edges, config, report)

    sizes = exams(8, config.d8_sizes)
    for name in config.d8_models:
        model, seconds = trained(f"d8-{name}", 8, 32, 128, D8_MODELS[name])
        for n, exam in sizes.items():
            theirs = published.at(published.D8_SIZES, published.D8.get(name), n)
            labels = {"model": name, "n": n, "seconds": seconds, "published_ln_bin_tv": theirs}
            add("d8", labels, model, exam)


def untrained(exams: dict[int, Exam], edges: Array, config: Config, report: Report) -> None:
    """Newton–Schulz at d = 16, beside the exact GP's own moments through the same bins.

    `moments_tv` is the TV before the bins, from the exact GP in float64. It is what the solver and
    rounding leave, and the rest of `bin_tv` is the head's.
    """
    prior, longest = _shared.rbf_prior(16), config.wide_context
    models = [
        construct.gp(prior.kernel, prior.noise, 16, depth, longest, solver="newton_schulz")
        for depth in config.wide_depths
    ]
    head = heads.MomentBins(edges, prior.noise**2)  # what `construct.binned` gives a model

    @jax.vmap
    def binned(out: icl.Gaussian) -> icl.Prediction:
        return head.predict(jnp.column_stack([out.mean, out.variance]), 0.0, 1.0)

    for n, exam in exams.items():
        if n > longest:
            continue
        with jax.enable_x64(True):
            precise = jax.lax.map(prior.posterior, cast(exam.tasks.prompt, jnp.float64))
        labels: Row = {"method": "exact", "depth": None, "n": n}
        methods: list[tuple[Row, icl.Prediction]] = [(labels, exam.exact)]
        for model in models:
            labels = {"method": "newton_schulz", "depth": model.depth, "n": n} | cost(model, n)
            methods.append((labels, predictions(model, exam.tasks.prompt)))
        for labels, out in methods:
            assert isinstance(out, icl.Gaussian)
            with jax.enable_x64(True):
                distance = analysis.total_variation(precise, cast(out, jnp.float64))
            scores = {"bin_tv": _shared.scores(binned(out), exam)["bin_tv"], "ok": out.ok.mean(1)}
            report.add("untrained", labels, scores | {"moments_tv": np.asarray(distance).mean(1)})


def draw(tables: dict, figure: Figure) -> None:
    d8, depth, longest, coverage, wide = figure.subplots(1, 5)
    for name, style in (("unnormalised", "k:"), ("normalised", "k--")):
        d8.plot(published.D8_SIZES, np.exp(published.D8[name]), style, label=f"published, {name}")
    plot(d8, tables["d8"], "n", "bin_tv", "model")
    d8.set_title("d = 8, trained to n = 128")
    rows = [row for row in tables["d16"] if row["n"] != 960 or row["longest"] != 256]
    for axes in (depth, wide):
        theirs = np.exp(published.D16[32, 256])
        axes.plot(published.D16_SIZES, theirs, "k--", label="published, depth 32")
    plot(depth, where(rows, longest=256), "n", "bin_tv", "depth")
    within = [row for row in where(tables["d16"], depth=16) if row["n"] < 1024]
    plot(longest, within, "n", "bin_tv", "longest")
    plot(coverage, where(rows, longest=256), "n", "coverage", "depth")
    plot(wide, where(tables["untrained"], method="newton_schulz"), "n", "bin_tv", "depth")
    exact = where(tables["untrained"], method="exact")
    plot(wide, exact, "n", "bin_tv", color="k", linestyle=":", marker="", label="exact GP, binned")
    wide.set_title("Newton–Schulz")
    depth.set_title("d = 16, trained to n = 256")
    longest.set_title("d = 16, depth 16")
    coverage.axhline(0.9, color="k", linewidth=0.5)
    coverage.set(yscale="linear", title="d = 16, trained to n = 256")
