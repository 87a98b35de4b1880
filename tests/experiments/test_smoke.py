import json
from pathlib import Path

import chains
import jax
import numpy as np
import oracles
import pytest
from reports import agrees, check_near_the_oracle, ratio, recorded
from scipy import special, stats
from sklearn import linear_model, model_selection, pipeline, preprocessing

import icljax as icl
from icljax import cli
from icljax.experiments import _run
from icljax.experiments._adapt import _dimension as _adapt_dimension
from icljax.experiments._adapt import _shared as _adapt
from icljax.experiments._classes import _laplace, _real
from icljax.experiments._ppd import _context, _cost, _outside, _spectrum
from icljax.experiments._ppd import _shared as _ppd
from icljax.experiments._report import Report, where
from icljax.experiments._tables import _raw

pytestmark = pytest.mark.slow


def smoke(name):
    assert cli.main(["reproduce", name, "--preset", "smoke", "--out", "out", "--cores", "4"]) == 0
    assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
    listed = json.loads(Path("out/.icljax-files.json").read_text())["files"]
    assert {path.name for path in Path("out").glob("[!.]*.*")} == listed.keys()
    result = json.loads(Path("out/result.json").read_text())
    assert [result[k] for k in ("format", "version", "name", "preset")] == [
        "icljax-result",
        1,
        name,
        "smoke",
    ]
    assert {"config", "seed", "versions", "hardware", "seconds"} <= result.keys()
    return result["tables"]


def last_key(of):
    """Each experiment splits its seed's key, and draws its test tasks from one part."""
    return jax.random.split(jax.random.key(_run.SEED), of)[-1]


def each(function, *batches):
    return jax.device_get(jax.jit(lambda *a: jax.lax.map(lambda b: function(*b), a))(*batches))


def drawn(prior, key, tasks, n):
    return each(lambda key: prior.sample(key, n, 16), jax.random.split(key, tasks))


def means(model, prompts):
    return each(lambda prompt: icl.predict(model, prompt).mean, prompts)


def local_fits(degree, bandwidth, ridge, x, y, query):
    def fit(*task):
        return oracles.local_polynomial(
            degree, bandwidth, *task, lambda u: np.exp(-(u**2) / 4), ridge
        )

    return np.array(list(map(fit, x, y, query)))


def test_the_list(capsys):
    assert cli.main(["reproduce", "--list", "--cores", "4"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(_run.NAMES)
    assert all(tuple(_run.module(name).PRESETS) == _run.PRESETS for name in _run.NAMES)


def test_depth():
    tables = smoke("ppd-depth")
    (cell,), (terms,) = tables["depth"], tables["width"]
    assert 0 < cell["bin_tv"]["mean"] < cell["tv"]["mean"] < 1
    assert terms["total"]["mean"] == pytest.approx(cell["tv"]["mean"], abs=0.05)


def test_spectrum():
    tables = smoke("ppd-spectrum")
    tops = [row["top"]["mean"] for row in tables["spectrum"] if row["attention"] == "normalised"]
    assert tops == pytest.approx([1, 1])
    exponents = {row["quantity"]: row["exponent"] for row in tables["exponent"]}
    logs = []
    for row in where(tables["spectrum"], attention="unnormalised"):
        n, key = row["n"], jax.random.key(_run.SEED)
        points = _ppd.exam(
            jax.random.fold_in(key, n), _ppd.rbf_prior(2), (n, n), 2, 8
        ).tasks.prompt.x
        grams = np.array([oracles.rbf(0.8)(x, x) + 0.04 * np.eye(n) for x in np.asarray(points)])
        assert agrees(row["top"], np.linalg.norm(grams, 2, axis=(1, 2)))
        assert agrees(row["condition"], np.linalg.cond(grams))
        logs.append(np.log2(np.linalg.cond(grams)))
    assert agrees(exponents["condition, unnormalised"], logs[1] - logs[0])
    wide, (line,) = where(tables["depth"], solver="newton_schulz"), tables["line"]
    assert [row["width"] for row in wide] == [3 * n + 8 for n in (2, 4, 32)]
    fit = stats.linregress([1, 2, 5], [row["depth"]["mean"] for row in wide])
    assert tuple(line["per_doubling"].values()) == pytest.approx((fit.slope, fit.stderr), abs=1e-4)


def test_newton_schulz_depths_are_the_least_whole_ones_from_any_guess():
    prior, tolerance = _ppd.rbf_prior(2), 3e-3
    exam = _ppd.exam(jax.random.key(0), prior, (4, 4), 16, 8)
    errors = {d: _spectrum._errors(prior, exam, "newton_schulz", d) for d in range(3, 11)}
    least = [1 + max(d for d in errors if errors[d][task] > tolerance) for task in range(16)]
    assert len(set(least)) > 1
    for guess in (3, 10):
        assert _spectrum.needed_exactly(prior, exam, tolerance, guess).tolist() == least


@pytest.mark.parametrize("solver", ["richardson", "chebyshev", "newton_schulz"])
def test_flops_agree_with_xla_on_the_unrolled_program(solver):
    model = icl.construct.gp(icl.kernels.RBF(), 0.2, 2, 24, 64, solver=solver)
    prompt = icl.Prompt(np.zeros((64, 2)), np.zeros(64), np.zeros((1, 2)))

    def unrolled(model, prompt):
        with jax.disable_jit():
            return _cost.moments(model, prompt)

    program = jax.jit(unrolled).lower(model, prompt)
    assert "stablehlo.while" not in program.as_text()
    # A loop's last turn also updates the context, which the unrolled program can drop.
    assert 1 <= _cost.cost(model, 64)["flops"] / program.cost_analysis()["flops"] < 1.06


def test_context():
    tables = smoke("ppd-context")
    assert tables["d16"][0]["bin_tv"]["mean"] < 0.1
    assert [row["method"] for row in tables["untrained"]] == ["exact", "newton_schulz"]


def test_the_untrained_rows_separate_the_bins_from_the_solver():
    prior, edges = _ppd.rbf_prior(16), np.linspace(-3, 3, 65)
    exam = _ppd.exam(jax.random.key(0), prior, (8, 8), 3, 4)
    config = _context.Config(0, 0, 3, wide_depths=(6,), wide_context=8)
    _context.untrained({8: exam, 9: None}, edges, config, report := Report(Path()))
    exact, shallow = report.tables["untrained"]
    model = icl.construct.gp(prior.kernel, 0.2, 16, 6, 8, solver="newton_schulz")
    binned = each(lambda p: icl.predict(icl.construct.binned(model, edges), p), exam.tasks.prompt)
    assert agrees(shallow["bin_tv"], _ppd.scores(binned, exam)["bin_tv"])
    law = stats.norm(exam.exact.mean[..., None], np.sqrt(exam.exact.variance)[..., None])
    masses, midpoints = np.diff(law.cdf(edges)), law.pdf((edges[1:] + edges[:-1]) / 2)
    gap = masses / masses.sum(2, keepdims=True) - midpoints / midpoints.sum(2, keepdims=True)
    assert exact["bin_tv"]["mean"] == pytest.approx(abs(gap).sum(2).mean() / 2, 0.01)
    assert 0 < exact["moments_tv"]["mean"] < 1e-6
    assert shallow["moments_tv"]["mean"] == pytest.approx(shallow["bin_tv"]["mean"], 0.05)


def test_outside():
    tables = smoke("ppd-outside")
    for table, score in (("tnp", "log_density"), ("mixture", "crps"), ("linear", "loss")):
        ours, exact = (where(tables[table], method=m) for m in ("constructed", "exact mixture"))
        for row, other in zip(ours, exact, strict=True):
            assert row[score] == pytest.approx(other[score], rel=0.01)
            assert row["ok"]["mean"] == 1
    ours, _, oracle = (row["log_density"] for row in tables["tnp"])
    assert oracle["mean"] == pytest.approx(1.525, abs=3 * oracle["stderr"])  # found in NumPy
    assert oracle["mean"] - 0.4 < ours["mean"] < oracle["mean"]
    ours, _, oracle = tables["mixture"]
    assert ours["crps"]["mean"] > oracle["crps"]["mean"]
    assert oracle["coverage"]["mean"] == pytest.approx(0.5, abs=1e-5)

    # The score as it is published: two errors against sampled labels, which pair by task.
    random, count = np.random.default_rng(0), 40_000
    x, noise = random.normal(size=(count, 20, 10)), random.choice([1.0, 3.0, 5.0], count)
    w = random.normal(size=(count, 10, 1))
    y = x @ w + noise[:, None, None] * random.normal(size=(count, 20, 1))
    covariances = x @ x.mT + np.array([1, 9, 25]).reshape(3, 1, 1, 1) * np.eye(20)
    solved = np.linalg.solve(covariances, y)
    weights = special.softmax(
        -(np.linalg.slogdet(covariances)[1] + (y * solved).sum((2, 3))) / 2, 0
    )
    fits = x.mT @ solved
    mixed, known = (
        (weights[..., None, None] * fits).sum(0),
        fits[noise.astype(int) // 2, range(count)],
    )
    loss = np.mean(((mixed - w) ** 2 - (known - w) ** 2).sum(1)) / 2
    (cell,) = where(tables["linear"], method="constructed", noise="{1, 3, 5}")
    assert cell["loss"]["mean"] == pytest.approx(loss, abs=3 * cell["loss"]["stderr"])
    assert cell["loss"]["stderr"] < loss / 8


def test_an_expected_score_is_the_mean_over_the_labels():
    out, law = icl.Gaussian([0.0, 30.0], [1.0, 400.0]), icl.Gaussian([0.5, 10.0], [0.25, 900.0])
    assert np.allclose(_outside.expected(out.log_prob, law), -law.kl(out) - law.entropy())
    assert np.allclose(_outside.expected(law.crps, law), np.sqrt(law.variance / np.pi), 1e-4)


def test_a_stratified_error_leaves_out_the_gaps_between_strata():
    values = np.random.default_rng(0).normal([[0], [100], [300]], [[1], [2], [3]], (3, 4))
    found = _outside.stratified(values)
    assert found.mean() == pytest.approx(values.mean())
    assert stats.sem(found) == pytest.approx(np.linalg.norm(stats.sem(values, axis=1)) / 3)


def test_mixture():
    rows = {row["method"]: row for row in smoke("ppd-mixture")["distance"]}
    parts = [icl.priors.GP(icl.kernels.RBF(scale), 0.2, 2) for scale in (0.4, 1.2)]
    tasks = _ppd.exam(
        jax.random.fold_in(last_key(4), 8), icl.priors.Mixture(parts), (8, 8), 32, 4
    ).tasks
    grid, exact, likeliest = np.linspace(-8, 8, 8001)[:, None], [], []
    for x, y, query in zip(*oracles.arrays(tasks.prompt), strict=True):
        logs, evidence = [], []
        for kernel in map(oracles.rbf, (0.4, 1.2)):
            mean, variance = oracles.gp(kernel, 0.2, x, y, query)
            logs.append(stats.norm.logpdf(grid, mean, variance**0.5))
            evidence.append(
                stats.multivariate_normal.logpdf(y, cov=kernel(x, x) + 0.04 * np.eye(8))
            )
        exact.append(special.logsumexp(logs, 0, special.softmax(evidence)[:, None, None]))
        likeliest.append(logs[np.argmax(evidence)])

    def kl(logs):
        return np.sum(np.exp(exact) * (np.array(exact) - logs), axis=1) / 500

    model = icl.load("out/model.safetensors")
    pretrained = each(lambda prompt: icl.predict(model, prompt).log_prob(grid), tasks.prompt)
    assert agrees(rows["pretrained"]["kl"], kl(pretrained), 0.01)
    assert agrees(rows["most probable GP"]["kl"], kl(likeliest))
    assert agrees(
        rows["most probable GP"]["tv"],
        np.abs(np.exp(exact) - np.exp(likeliest)).sum(1) / 1000,
        0.01,
    )
    assert rows["best fixed GP"]["kl"]["mean"] > rows["most probable GP"]["kl"]["mean"]
    # No model that ignores the context does better than the labels' own distribution.
    assert kl(pretrained).mean() < 0.8 * kl(stats.norm.logpdf(grid, 0, 1.04**0.5)).mean()


def test_sacramento():
    tables = smoke("ppd-sacramento")
    assert tables["data"] == [{"sales": 552, "log_evidence": pytest.approx(-737.49, abs=0.02)}]
    assert tables["largest_error"][0]["mean"] < 0.01


def test_local_construction():
    tables = smoke("locpol-construction")
    assert tables["variants"][0]["worst"] < 1e-6
    assert tables["sizes"][0]["worst"] < 1 / 256
    (same,) = where(
        recorded("locpol-construction")["solvers"], degree=1, solver="gd", tolerance=0.01
    )
    assert tables["solvers"][0]["blocks"] == same["blocks"]


def test_local_rate():
    tables = smoke("locpol-rate")
    (constructed,) = where(tables["risk"], method="transformer")
    assert constructed["distance"]["mean"] < 1e-4 < constructed["variance"]["mean"]
    short, long = where(tables["risk"], method="direct")
    for row in where(tables["slope"], method="direct"):
        fall = long[row["part"]]["mean"] / short[row["part"]]["mean"]
        assert (row["slope"]["mean"], row["theory"]) == pytest.approx(
            (np.log2(fall), -2 / 3), abs=1e-3
        )


def test_local_pretraining():
    tables = smoke("locpol-pretrain")
    rows = {(row["method"], row["n"]): row for row in tables["risk"]}
    tasks, model = (
        drawn(icl.priors.Fourier(), last_key(4), 16, 35),
        icl.load("out/noisy-labels.safetensors"),
    )
    # The prior's covariance, by quadrature over the frequencies along the gap and across it.
    along, across = np.linspace(-15, 15, 301)[:, None], np.arange(0.005, 15, 0.01)
    density = stats.norm.pdf(along, 0, 3.14) * stats.rayleigh.pdf(across, 0, 3.14) / 1000
    power = np.sum(density * (1 + along**2 + across**2) ** -4.5, axis=1) / 2

    def kernel(a, b):
        return np.cos(np.linalg.norm(a[:, None] - b, axis=2)[..., None] * along[:, 0]) @ power

    for n in (15, 35):
        prompts = tasks.prompt.replace(x=tasks.prompt.x[:, :n], y=tasks.prompt.y[:, :n])
        best = [oracles.gp(kernel, 0.01, *t)[0] for t in zip(*oracles.arrays(prompts), strict=True)]
        ours, least = (1e5 * (fit - tasks.truth) ** 2 for fit in (means(model, prompts), best))
        assert agrees(rows["transformer", n]["risk"], ours)
        assert agrees(rows["best linear", n]["risk"], least, 0.01)
        assert agrees(rows["transformer", n]["above_best_linear"], ours - least, 0.01)
        assert ours.mean() < 0.5 * 1e5 * np.mean(tasks.truth**2)  # the risk of predicting 0
    assert rows["local cubic", 35]["risk"]["mean"] < 4 * least.mean()
    (memorised,) = tables["prompts"]
    assert memorised["risk"]["mean"] > 2 * rows["transformer", 15]["risk"]["mean"]


def test_the_shipped_fourier_model_beats_the_published_one():
    risk = icl.evaluate(
        jax.random.key(7), icl.pretrained("fourier-d3"), icl.priors.Fourier(), 2048, 15
    )["risk"]
    assert risk.mean + 2 * risk.stderr < 2.985e-5


def test_the_shipped_model_is_calibrated_at_four_times_its_training_length():
    prior, model = icl.priors.GP(icl.kernels.RBF(0.8), 0.2, 16), icl.pretrained("gp-d16")

    def covered(model, task):
        return icl.analysis.coverage(icl.predict(model, task.prompt), task.target)

    found = icl.evaluate(jax.random.key(7), model, prior, 16, 1024, 64, metrics={"": covered})[""]
    assert found.mean == pytest.approx(0.9, abs=0.04)  # four standard errors
    with pytest.raises(ValueError, match="gp-d16"):
        icl.pretrained("gp")


def test_the_shipped_wavelet_model_is_within_three_percent_of_the_oracle_at_its_longest_context():
    model, excess, least = icl.pretrained("besov-d1"), [], []
    prior = icl.priors.Mixture([icl.priors.Besov(1, 1.0, beta, 9) for beta in (0.5, 1.0, 2.0, 3.0)])

    @jax.jit
    def predictions(model, part, keys):
        def one(key):
            prompt = part.sample(key, 256, 16).prompt
            return icl.predict(model, prompt).mean, prior.posterior(prompt)

        return jax.lax.map(one, keys)

    for level, keys in enumerate(jax.random.split(jax.random.key(7), (4, 64))):
        ours, oracle = predictions(model, prior.priors[level], keys)
        mean, variance = oracle.means[..., level], oracle.variances[..., level] - 1
        value, stderr = ratio(*(variance + (fit - mean) ** 2 for fit in (ours, oracle.mean)))
        assert stderr < 0.03
        assert value < 1.03 + 3 * stderr  # the roughest level is at the bound
        excess.append((ours - oracle.mean) ** 2)
        least.append(oracle.variance - 1)
    value, stderr = ratio(np.vstack(excess), np.vstack(least))  # over the whole prior
    assert value + 3 * stderr < 0.03


def test_adaptivity_to_smoothness():
    tables, prior = smoke("adapt-smoothness"), _adapt.besov_mixture(2)
    rows = {row["method"]: row for row in where(tables["risk"], smoothness=2)}
    prompts = drawn(prior.priors[2], jax.random.fold_in(last_key(2), 2), 64, 8).prompt
    known, weights = each(
        lambda p: (prior.priors[2].posterior(p), prior.posterior_weights(p)), prompts
    )
    fits = {
        "known level": known.mean,
        "mixture oracle": means(prior.posterior, prompts),
        "assumes 0.5": means(prior.priors[0].posterior, prompts),
        "transformer": means(icl.load("out/besov-d1.safetensors"), prompts),
        "local polynomial": local_fits(0, 0.2, 1, prompts.x, prompts.y, prompts.query),
    }
    risks = {name: known.variance - 1 + (fit - known.mean) ** 2 for name, fit in fits.items()}
    for name, risk in risks.items():
        assert agrees(rows[name]["risk"], risk)
        if name != "mixture oracle":
            expected = ratio(risk, risks["mixture oracle"])
            assert tuple(rows[name]["ratio"].values()) == pytest.approx(expected, rel=0.01)
    assert agrees(where(tables["weight"], smoothness=2)[0]["on_truth"], weights[:, 2])
    assert rows["transformer"]["ratio"]["mean"] < 1.5  # predicting 0 gives about 4


def test_adaptivity_to_dimension():
    tables = smoke("adapt-dimension")
    check_near_the_oracle(tables["constructed"])
    assert [row["tasks"] for row in tables["constructed"]] == [6, 3] * 4  # fewer past n = 8
    assert [row["tasks"] for row in tables["constructed_slope"]] == [3] * 8
    rows = {row["method"]: row for row in where(tables["risk"], smoothness=2, r=1, n=8)}
    part = icl.priors.MultiIndex(3, 1.0, icl.priors.Besov(1, 0, 2.0, 1), "coordinates")
    keys, axes = jax.random.split(jax.random.fold_in(last_key(2), 2), 6), np.arange(6) % 3
    prompts = _adapt_dimension._prompts(part, keys, axes, 16)
    prompts = prompts.replace(x=prompts.x[:, :8], y=prompts.y[:, :8])
    known = each(lambda p, told: part.replace(weights=told).posterior(p), prompts, np.eye(3)[axes])
    model = icl.load("out/model.safetensors")
    fits = {"known level": part.posterior, "transformer": model}
    fits = {name: means(fit, prompts) for name, fit in fits.items()}
    for name, fit in (fits | {"known level and frame": known.mean}).items():
        assert agrees(rows[name]["risk"], known.variance - 1 + (fit - known.mean) ** 2)
    tasks = drawn(part, jax.random.key(7), 256, 8)
    assert np.mean((means(model, tasks.prompt) - tasks.truth) ** 2) < 0.75  # predicting 0 gives 1


def test_shift():
    tables = smoke("adapt-shift")
    (still, moved), (*shared, longer) = tables["risk"], tables["constructed"]
    check_near_the_oracle(tables["constructed"])
    assert (longer["n"], longer["tasks"]) == (24, 4)
    for ours, theirs in zip(shared, tables["risk"], strict=True):
        assert ours["oracle_risk"] == pytest.approx(theirs["posterior_risk"], rel=2e-3)
    # With so few wavelets, a rougher level is nearer than the shifted one's own, at 4κ + 3.
    assert still["chi_square_from_mixture"] == 3 < moved["chi_square_from_mixture"] <= 43
    assert moved["bayes_risk"]["mean"] < moved["risk"]["mean"] < moved["risk_bound"]["mean"]
    expected = moved["risk"]["mean"] / moved["posterior_risk"]["mean"]
    assert moved["ratio"]["mean"] == pytest.approx(expected, rel=1e-4)


def test_capacity():
    tables, prior = smoke("adapt-capacity"), _adapt.besov_mixture(2)
    (fresh,), (memorised,) = tables["size"], tables["prompts"]
    oracle = each(prior.posterior, drawn(prior, last_key(3), 64, 8).prompt)
    assert agrees(fresh["posterior_risk"], oracle.variance - 1)
    of_zero = np.mean(oracle.mean**2)
    assert 0 < fresh["distance"]["mean"] < of_zero / 3 < memorised["distance"]["mean"]


def test_single_index():
    rows, model = smoke("adapt-single-index")["risk"], icl.load("out/model.safetensors")
    moved = {"shift": np.full(11, 1.5), "spread": np.full(11, 0.5)}
    searched = jax.jit(jax.vmap(lambda p: icl.reference.single_index(p, heads=2, steps=3).mean))
    for name, shift in (("[1, 2]", moved), ("[-1, 1]", {})):
        link = icl.priors.Besov(1, 0, 2.5, 2, "db6", **shift)
        tasks = drawn(icl.priors.MultiIndex(5, 0.01, link), last_key(2), 64, 30)
        fits = means(model, tasks.prompt), local_fits(1, 1, 0.01, *oracles.arrays(tasks.prompt))
        ours, local, built = ((fit - tasks.truth) ** 2 for fit in (*fits, searched(tasks.prompt)))
        constructed, trained, polynomial = where(rows, coefficients=name, smoothness=2.5)
        assert constructed["risk"]["mean"] == pytest.approx(float(built.mean()), rel=0.01)
        assert agrees(trained["risk"], ours)
        assert agrees(polynomial["risk"], local[:32])
        above = polynomial["above_constructed"]["mean"]
        assert abs(above - (local - built)[:32].mean()) < 0.01 * built.mean()
        rougher = where(rows, coefficients=name, smoothness=2)[1]["risk"]["mean"]
        assert trained["fall"]["mean"] == pytest.approx(float(rougher - ours.mean()), rel=0.01)
    assert ours.mean() < 0.5 * np.mean(tasks.truth**2)  # the risk of predicting 0


def test_certificates():
    tables = smoke("symbols-certificates")
    (bounds,) = tables["quantiles"]
    assert bounds["observed"] < bounds["sampled"] < bounds["a_priori"] < bounds["margin"]
    assert bounds["within_a_priori"]["mean"] >= 0.9
    assert [row["violations"] for row in tables["random"]] == [0] * 5
    (anova,) = where(tables["certificates"], certificate="ANOVA")
    assert min(anova["certified"]["mean"], bounds["right"]["mean"]) > 0.9  # few strings collide
    assert all(row["log10_slack"]["mean"] >= 0 for row in tables["certificates"])


def test_geometry():
    tables = smoke("symbols-geometry")
    for law in tables["laws"]:
        right, wrong = law["certified_right"]["mean"], law["certified_wrong"]["mean"]
        assert right <= law["right"]["mean"] <= 1 - wrong
    found = [(row["diversity"], row["verdict"]) for row in tables["sets"]]
    assert found == [(2, "right"), (2, "wrong"), (1, "right"), (4, "wrong")]


def test_abstraction():
    tables = smoke("symbols-abstraction")
    assert where(tables["sampled"], prompt="tag")[0]["right_after"]["mean"] == 1
    tag, echo, blind = tables["star"]
    assert blind["gain"] > 0
    assert echo["score_after"] < 0 < tag["score_before"] < tag["score_after"]


def test_multipliers():
    (cell,) = smoke("symbols-multipliers")["error"]
    assert cell["error"]["mean"] < 0.5


def test_the_multipliers_help_with_majority():
    tables = smoke("symbols-majority")
    none, both = (row["error"]["mean"] for row in tables["error"])
    assert tables["both"][0]["none"]["mean"] == pytest.approx(none - both, abs=1e-5)
    assert both < none - 0.1


def test_linear_attention_becomes_gradient_descent():
    (cell,) = smoke("linear-gd")["depth"]
    assert cell["cosine"]["mean"] > 0.99
    # The best single step leaves (d + κ − 2)/(n + d + κ − 2) of d/3, where the kurtosis κ is 1.8.
    risk, descent = cell["risk"], cell["descent_risk"]
    assert descent["mean"] == pytest.approx(5 / 3 * 4.8 / 14.8, abs=3 * descent["stderr"])
    assert risk["mean"] == pytest.approx(descent["mean"], rel=0.1)
    assert cell["gain"]["mean"] == pytest.approx(descent["mean"] - risk["mean"], abs=1e-5)


def test_a_planted_step_of_descent_is_kept_and_random_weights_lack_it():
    tables = smoke("linear-planted")
    (planted, random), (descent, bayes) = tables["starts"], tables["references"]
    assert bayes["risk"]["mean"] < descent["risk"]["mean"]
    assert planted["first_distance"]["mean"] < 1e-10 < 0.1 < random["first_distance"]["mean"]
    assert planted["first_cosine"]["mean"] == pytest.approx(1)
    assert abs(random["first_cosine"]["mean"]) < 0.5 < planted["cosine"]["mean"]
    assert planted["risk"]["mean"] < 1.5 * descent["risk"]["mean"]
    tried = where(tables["tuning"], start="random")
    assert random["rate"] == min(tried, key=lambda row: row["risk"])["rate"]


def test_the_classifier_converges_at_the_rate_of_its_condition_number():
    tables = smoke("classes-depth")
    (cell,) = tables["rates"]
    assert cell["rate"]["mean"] == pytest.approx(-np.log(1 - 26**-0.5), rel=0.1)
    assert all(row["error"]["mean"] < row["bound"]["mean"] for row in tables["errors"])


def test_laplace_is_close_to_mcmc_on_large_counts():
    (cell,) = smoke("classes-laplace")["distances"]
    assert cell["ok"]
    assert cell["shift"]["mean"] < 0.2
    assert cell["width"]["mean"] == pytest.approx(1, abs=0.1)
    assert 0 < cell["distance"]["mean"] < 0.1


def test_the_sampler_finds_a_posterior_that_laplace_misses(x64):
    f, prompt = np.linspace(-60, 60, 4001), icl.Prompt([0.0], [1.0], [0.0])
    density = special.softmax(special.log_expit(f) - f**2 / 200)
    sampler = jax.jit(_laplace.draws, static_argnums=(1, 5, 6))
    draws = sampler(jax.random.key(0), "bernoulli", icl.kernels.RBF(1, 10), 0.0, prompt, 64, 300)
    for power in (1, 2):  # the mean is over twice the mode
        found = np.mean(draws**power, axis=(1, 2))
        assert abs(found.mean() - density @ f**power) < 4 * stats.sem(found)


def test_real_tables():
    tables = smoke("classes-tables")
    seed = int(jax.random.randint(jax.random.key(_run.SEED), (1,), 0, 2**30)[0])
    model = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression()
    )
    for cell in tables["tables"]:
        x, y = _real.load(cell["table"], 64, seed)
        right = model_selection.cross_val_score(model, x, y, cv=2).mean()
        assert cell["logistic"][0] == pytest.approx(right, abs=1e-4)
    (ours,) = where(tables["methods"], method="tabular-d16")
    gains = [cell["tabular-d16"][0] - cell["logistic"][0] for cell in tables["tables"]]
    assert ours["gain"]["mean"] == pytest.approx(np.mean(gains), abs=1e-4)
    assert ours["accuracy"]["mean"] > 0.75
    assert not {s[:2] for s in _real.TEST.values()} & {s[:2] for s in _real.DEVELOPMENT.values()}


def test_tables_as_they_come():
    baseline, *_, linear, ours = smoke("tables-raw")["losses"]
    seed = int(jax.random.randint(jax.random.key(_run.SEED), (), 0, 2**30))
    _, y = _raw.load("carData/TitanicSurvival", 64, seed)
    commonest = [max(("no", "yes"), key=list(half).count) for half in (y[32:], y[:32])]
    assert agrees(baseline["loss"], y != np.repeat(commonest, 32))
    gap = ours["loss"]["mean"] - linear["loss"]["mean"]
    assert ours["less_linear"]["mean"] == pytest.approx(gap, abs=1e-5)
    assert ours["less_baseline"]["mean"] + 2 * ours["less_baseline"]["stderr"] < 0


def test_a_model_of_two_tasks_has_learnt_those_and_not_regression():
    (cell,) = smoke("linear-diversity")["pools"]
    tasks = each(
        lambda key: icl.priors.Linear(2, 0.5).sample(key, 4, 4), jax.random.split(last_key(4), 64)
    )
    ridge = [
        oracles.gp(oracles.linear(), 0.5, *t)[0]
        for t in zip(*oracles.arrays(tasks.prompt), strict=True)
    ]
    assert agrees(cell["ridge_risk"], (ridge - tasks.truth) ** 2)
    assert cell["from_pool"]["mean"] < cell["from_ridge"]["mean"] / 2


def test_filtering_and_temporal_differences():
    tables, prior = smoke("sequences-dynamics"), icl.priors.RandomSystems(2, 2)
    rows = {row["method"]: row for row in where(tables["positions"], n=16)}
    assert [row["penalty"] for row in where(tables["tuning"], chosen=True)] == [0.1]
    metrics = {"least": lambda _, task: (task.truth - task.target) ** 2, "risk": "risk"}
    found = icl.evaluate(
        last_key(5), icl.construct.autoregression(1, outputs=2), prior, 64, 16, metrics=metrics
    )
    assert agrees(rows["Kalman filter"]["error"], found["least"].values)
    assert agrees(rows["autoregression"]["risk"], found["risk"].values)
    assert rows["trained"]["risk"]["mean"] < 0.8 * rows["zero"]["risk"]["mean"]
    assert tables["rates"][0]["ratio"]["mean"] == pytest.approx(1, abs=0.15)


def test_a_model_of_markov_chains_passes_the_unigrams_and_nears_the_construction():
    tables = smoke("sequences-markov")
    tasks = drawn(icl.priors.Markov(), last_key(5), 128, 16)
    last = {row["method"]: row["kl"] for row in where(tables["positions"], position=16)}
    for method, order in (("unigrams", 0), ("bigrams", 1), ("constructed", 1)):
        exact = [chains.posterior(y, 2, [order], 1.0) for y in tasks.prompt.y]
        assert agrees(last[method], stats.entropy(tasks.truth[:, 0], exact, axis=1))
    end = tables["training"][-1]
    assert end["kl"]["mean"] < 0.8 * last["unigrams"]["mean"]
    assert end["from_bigrams"]["mean"] < end["from_unigrams"]["mean"]
    untrained, trained, constructed = tables["circuit"]
    for measure in ("previous", "probe", "matching", "slope"):
        assert untrained[measure]["mean"] < trained[measure]["mean"]
        assert constructed[measure]["mean"] == 1
    assert all(row["error"] < 1e-6 and row["weight"]["mean"] > 1 / 3 for row in tables["orders"])


def test_a_recurrent_layer_learns_to_recall_and_goes_on_past_its_training():
    tables, prior = smoke("sequences-layers"), icl.priors.Recall(4, 8, 0.25)
    assert [row["learning_rate"] for row in where(tables["search"], chosen=True)] == [0.03]
    blind, trained = where(tables["positions"], first=4)
    keys = drawn(prior, last_key(3), 32, 120).prompt.x.argmax(axis=2)
    seen = [[row[t] in row[:t] for t in range(4, 8)] for row in keys]
    chances = np.append(np.full(7, 0.25 / 8), 0.75 + 0.25 / 8)
    assert agrees(blind["distance"], np.array(seen) * stats.entropy(chances, np.ones(8)))
    assert trained["distance"]["mean"] < 0.3 * blind["distance"]["mean"]
    blind, trained = where(tables["positions"], last=120)
    assert trained["distance"]["mean"] < 0.5 * blind["distance"]["mean"]
    assert trained["ok"]["mean"] == 1
    ridge, sgd = tables["constructed"]
    assert 1 < ridge["ratio"]["mean"] < sgd["ratio"]["mean"]
