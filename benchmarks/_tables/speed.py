"""The tables of the benchmarks."""

from .common import benchmark, cell, estimate, markdown, processor


def timings(result: dict, names: dict[str, str], base: str) -> str:
    times = result["times"]

    def line(name: str) -> list:
        ms, (low, high) = times[name]["ms"], times[name]["ms_range"]
        ratio = f"{ms / times[base]['ms']:.2f}"
        return [names[name], f"{ms:.0f} ({low:.0f}–{high:.0f})", ratio, times[name]["compile_s"]]

    header = ["", "ms (range)", f"Ratio to the first, on {processor(result['machine'])}"]
    return markdown([*header, "Compile, s"], map(line, names))


def gp_gradient() -> str:
    names = {
        "richardson": "icljax, Richardson",
        "chebyshev": "icljax, Chebyshev",
        "cholesky": "icljax, exact GP",
        "torch_scores_once": "PyTorch, Richardson, scores formed once",
        "torch_scores_in_each_layer": "PyTorch, Richardson, scores in each layer",
    }
    return timings(benchmark("gp_gradient"), names, "richardson")


def long_context() -> str:
    result = benchmark("long_context")
    fields = ("n", "seconds", "numpy_seconds", "compile_s", "peak_mb", "largest_difference")
    names = {"least_squares": "Gradient descent", "gp_linear": "Linear GP", "gp_kernel": "RBF GP"}
    header = ["", "n", "s", "NumPy, s", "Compile, s", "Peak MB", "Largest difference"]
    return markdown(header, ([text, *(result[k][f] for f in fields)] for k, text in names.items()))


def training_step() -> str:
    result = benchmark("training_step")
    names = {n: n.replace("torch", "PyTorch").replace("_", ", ") for n in result["times"]}
    peak = f"{result['fraction_of_peak']:.0%} of the {result['peak_gflops']} GFLOP/s"
    note = f"\nicljax's step averages {peak} that one large product reaches.\n"
    return timings(result, names, "icljax") + note


def training_scaling() -> str:
    sizes = benchmark("training_step")["scaling"].items()
    body = ([n.replace("_", " "), round(r["ms"]), r["compile_s"], r["peak_mb"]] for n, r in sizes)
    return markdown(["", "ms", "Compile, s", "Peak MB"], body)


def _spread(time: dict, digits: int) -> str:
    median, low, high = (f"{t:.{digits}f}" for t in (time["median"], *time["range"]))
    return f"{median} ({low}–{high})"


def first_step() -> str:
    result = benchmark("first_step_waits")
    times, rows = result["seconds"], []
    for name, text, base in [
        ("release", "The defaults, at commit 3c87dab", "release"),
        ("defaults", "The defaults", "release"),
        ("adamw_6", "`optax.adamw`, depth 6", "adamw_6"),
        ("adamw_60", "`optax.adamw`, depth 60", "adamw_6"),
    ]:
        ratio = times[name]["median"] / times[base]["median"]
        rows.append([text, _spread(times[name], 1), f"{ratio:.2f}"])
    return markdown(["", "s (range)", f"Ratio, on {processor(result['machine'])}"], rows)


def cores() -> str:
    names = {
        "defaults": "The defaults",
        "use_all_cores": "After `use_all_cores()`",
        "one": "On JAX's one device",
    }
    times = benchmark("first_step_cores")["ms"]
    rows = ([text, *(_spread(t, 0) for t in times[n].values())] for n, text in names.items())
    return markdown(["", "A step, ms (range)", "`evaluate` on 256 tasks, ms"], rows)


def h100() -> str:
    fields = ("chips", "context", "shard", "step_gb", "evaluation_gb")
    body = ([case[field] for field in fields] for case in benchmark("h100")["cases"])
    return markdown(["Chips", "Context", "`shard`", "Step, GB", "Evaluation, GB"], body)


def binned_gp() -> str:
    result = benchmark("binned_gp")
    gaps = result["log_loss_above_exact"]
    header = ["Minutes", *(f"n in {n}" if "," in n else f"n = {n}" for n in gaps)]
    return markdown(header, [[result["minutes"], *gaps.values()]])


def local_polynomial() -> str:
    names = {
        "float64": "icljax, float64",
        "float32": "icljax, float32",
        "statsmodels": "statsmodels",
    }
    return timings(benchmark("local_polynomial"), names, "float64")


def certificates() -> str:
    sizes = benchmark("certificates")["sizes"]
    least = next(iter(sizes.values()))["icljax"]["ms"]

    def line(n: str) -> list:
        ours, peer = sizes[n]["icljax"], sizes[n]["scikit-learn"]["ms"]
        ratios = (f"{ours['ms'] / base:.1f}" for base in (least, peer))
        return [n, round(ours["ms"]), *ratios, ours["compile_s"]]

    header = ["n", "ms", "Growth", "Ratio to scikit-learn's fit", "Compile, s"]
    return markdown(header, map(line, sizes))


def cg_convergence() -> str:
    def line(row: dict) -> list:
        ours, times = row["icljax"], row["times"]
        errors = (estimate(row[name]["log_error"], 2) for name in ("icljax", "numpy"))
        ratio = f"{times['icljax']['ms'] / times['numpy']['ms']:.1f}"
        worst = f"{ours['within']} (worst {ours['worst']:.0e})"
        problem = row["n"], row["noise"], row["steps"]
        return [*problem, *errors, worst, ratio, times["icljax"]["compile_s"]]

    header = ["n", "σ", "Steps", "log₁₀ RMS error", "NumPy's", "Tasks under 1e-3"]
    header += ["Time over NumPy's", "Compile, s"]
    return markdown(header, map(line, benchmark("conjugate_gradients")["convergence"]))


def batched_factorisations() -> str:
    def line(row: dict) -> list:
        ours, peer = (row["times"][name] for name in ("icljax", "jax"))
        ratio = f"{ours['ms'] / peer['ms']:.2f}"
        return [f"{row['batch']:,}", row["n"], ours["ms"], peer["ms"], ratio, ours["compile_s"]]

    header = ["Matrices", "n", "icljax, ms", "JAX, ms", "Ratio", "Compile, s"]
    return markdown(header, map(line, benchmark("batched_factorisations")["cases"]))


def cg_derivatives() -> str:
    rows = benchmark("conjugate_gradients")["derivatives"]
    body = ([r["dtype"], r["implicit"], *(f"{e:.0e}" for e in r["errors"].values())] for r in rows)
    return markdown(["", "`implicit`", *(f"σ = {noise}" for noise in rows[0]["errors"])], body)


_SOLVERS = {"newton_schulz": "Newton–Schulz", "chebyshev": "Chebyshev", "cg": "CG"}
_EXACT = {"construction": "Construction, ms", "reference": "`reference.gp`, ms", "peer": "Peer, ms"}


def _ms(time: dict) -> str:
    return f"{time['ms']:,.{0 if time['ms'] >= 10 else 1}f}"


def newton_schulz_values() -> str:
    def line(row: dict) -> list:
        times, ours = row["times"], row["times"]["construction"]
        share = f"{times['iteration']['ms'] / ours['ms']:.0%}"
        errors = f"{ours['error']:.0e} ({times['peer']['error']:.0e})"
        sizes = row["dtype"], row["n"], row["depth"]
        return [*sizes, *(_ms(times[k]) for k in _EXACT), share, errors, ours["compile_s"]]

    header = ["", "n", "Depth", *_EXACT.values(), "Share of NumPy's rate", "Error (peer's)"]
    return markdown([*header, "Compile, s"], map(line, benchmark("newton_schulz")["values"]))


def gp_jobs() -> str:
    jobs = benchmark("gp_jobs")
    names = {
        "gradient": "A gradient",
        "evidence": "The evidence's gradient",
        "batch": "Small prompts",
        "later": "Later queries",
    }

    def line(name: str) -> list:
        job = jobs[name]
        times = (_ms(job[k]) if k in job else "" for k in _EXACT)
        error = f"{job['construction']['error']:.0e}" if "construction" in job else ""
        return [names[name], *times, f"{job['reference']['ms'] / job['peer']['ms']:.2f}", error]

    header = [
        "",
        "Construction, ms",
        "Exact, ms",
        "Peer, ms",
        "Exact ÷ peer",
        "Construction's error",
    ]
    return markdown(header, map(line, names))


def newton_schulz_solvers() -> str:
    def line(row: dict) -> list:
        found = (row["times"][name] for name in _SOLVERS)
        return [row["noise"], row["queries"], *(f"{_ms(t)} ({t['depth']:,})" for t in found)]

    header = ["σ", "Queries", *(f"{name}, ms (depth)" for name in _SOLVERS.values())]
    return markdown(header, map(line, benchmark("newton_schulz")["solvers"]))


def causal_gp() -> str:
    def line(row: dict) -> list:
        ours, other, peer = (row["times"][k] for k in ("gram_schmidt", "newton_schulz", "peer"))
        times = (f"{_ms(t)} ({t['depth']})" for t in (ours, other))
        ratio, errors = (
            f"{other['ms'] / ours['ms']:.0f}",
            f"{ours['error']:.0e}, {other['error']:.0e}",
        )
        return [row["n"], *times, ratio, _ms(peer), errors, ours["compile_s"]]

    header = ["n", "Gram–Schmidt, ms (depth)", "Newton–Schulz, ms (depth)", "Ratio", "Peer, ms"]
    return markdown([*header, "Errors", "Compile, s"], map(line, benchmark("causal_gp")["races"]))


def causal_gp_steps() -> str:
    def line(row: list[dict]) -> list:
        problem = (row[0][name] for name in ("dim", "lengthscale", "noise"))
        return [*problem, *(f"{case['steps']} ({case['rule']})" for case in row)]

    rows = benchmark("causal_gp")["steps"]
    header = ["d", "Lengthscale", "σ", *(f"n = {case['n']}" for case in rows[0])]
    return markdown(header, map(line, rows))


def _solver(case: dict) -> str:
    return f"{_SOLVERS[case['solver']]}, {case['depth']}"


def gp_regressor() -> str:
    def line(case: dict) -> list:
        ours, peer = (case["times"][name]["ms"] / 1000 for name in ("icljax", "scikit-learn"))
        lead = f"{round(case['lead'], 2) + 0:.2f}".replace("-", "−")
        table = f"{case['columns']}{', `ard`' * case['ard']}", case["noise"], _solver(case)
        times = f"{ours:.1f}", f"{peer:.1f} ({case['restarts']})", f"{ours / peer:.2f}"
        return [*table, *times, lead, case["times"]["icljax"]["compile_s"]]

    header = ["Columns", "σ", "Solver, depth", "s", "scikit-learn, s (restarts)", "Ratio"]
    header += ["Lead, nats", "Compile, s"]
    return markdown(header, map(line, benchmark("gp_regressor")["cases"]))


def gp_regressor_row() -> str:
    now, release = (benchmark("gp_regressor_row")["times"][name] for name in ("now", "release"))
    line = [_ms(now), _ms(release), f"{release['ms'] / now['ms']:.1f}"]
    return markdown(["One more row, ms", "At commit 3c87dab, ms", "Ratio"], [line])


_LARGE = ["s", "Peak GB", "RMSE", "In the 90% interval"]


def _large(fit: dict) -> list:
    return [
        f"{fit['s']:.0f}",
        f"{fit['peak_mb'] / 1000:.1f}",
        *map(cell, (fit["rmse"], fit["covered"])),
    ]


def inducing_diamonds() -> str:
    ours, peers = (benchmark("inducing_diamonds")[name] for name in ("icljax", "gpytorch"))
    body = [["`GPRegressor`", *_large(ours), ""]]
    for peer in peers:
        name = f"SGPR, {peer['steps']} steps on {peer['rows']:,} rows"
        ratio = f"{'' if peer['met'] else 'over '}{peer['s'] / ours['s']:.1f}"
        body.append([name, *_large(peer), ratio])
    body.append(["Boosting", "", "", cell(ours["boosting"]), "", ""])
    for fit in benchmark("inducing_diamonds")["other_splits"].values():
        scores = cell(fit["rmse"]), cell(fit["covered"])
        body.append(["`GPRegressor`, on another split", "", "", *scores, ""])
    return markdown(["", *_LARGE, "Ratio of times"], body)


def inducing_tables() -> str:
    def line(name: str, fit: dict) -> list:
        scores = (cell(fit[score]) for score in ("rmse", "covered", "boosting"))
        return [name, f"{fit['rows']:,}", fit["solver"], *scores]

    found = benchmark("inducing_tables")["tables"]
    header = ["Table", "Rows", "`solver_`", *_LARGE[2:], "Boosting's RMSE"]
    return markdown(header, map(line, found, found.values()))


def inducing_growth() -> str:
    found = benchmark("inducing_growth")
    seconds = {
        "`GPRegressor`, with compiling": [fit["s"] for fit in found["estimator"]],
        "`inducing_gp` with 256 points": [t["ms"] / 1000 for t in found["construction"].values()],
    }
    body = ([name, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}"] for name, (a, b) in seconds.items())
    return markdown(["", "10,000 rows, s", "100,000 rows, s", "Ratio"], body)


def vector_labels() -> str:
    def line(case: dict) -> list:
        one, many = (case["times"][name]["ms"] for name in ("one", "many"))
        name = f"`{case['solver']}`, {case['depth']}" if case["depth"] else "`reference.gp`"
        return [name, case["queries"], one, many, f"{many / one:.2f}", f"{case['error']:.0e}"]

    header = ["Solver, depth", "Queries", "One output, ms", "Eight, ms", "Ratio", "Error"]
    return markdown(header, map(line, benchmark("vector_labels")["cases"]))


def depths() -> str:
    def line(case: dict) -> list:
        ms = {way: found["ms"] for way, found in case["times"].items()}
        ratios = (f"{ms[f'every{part}'] / ms[f'deepest{part}']:.2f}" for part in ("", "_moments"))
        seconds = ", ".join(str(case["times"][way]["compile_s"]) for way in ("deepest", "every"))
        return [f"`{case['model']}`, {case['depth']}", ms["deepest"], ms["every"], *ratios, seconds]

    header = ["Model, depth", "Deepest, ms", "64 depths, ms", "Ratio", "With no diagnostics"]
    return markdown([*header, "Compile each, s"], map(line, benchmark("depths")["cases"]))


def depth_sweep() -> str:
    seconds = [benchmark("depths")["sweeps"][way]["seconds"] for way in ("together", "apart")]
    return markdown(["`predict_depths`, s", "`predict` on each, s"], [seconds])


def single_index() -> str:
    def line(case: dict) -> list:
        whole, mean, exact = (case["times"][name] for name in ("predict", "mean", "reference"))
        times = whole["ms"], mean["ms"], exact["ms"], f"{mean['ms'] / exact['ms']:.1f}"
        return [case["heads"], case["steps"], *times, whole["compile_s"]]

    header = ["Heads", "Steps", "`predict`, ms", "Mean alone, ms", "Reference, ms", "Ratio"]
    return markdown([*header, "Compiling, s"], map(line, benchmark("single_index")["cases"]))


def import_time() -> str:
    result = benchmark("import_time")
    return markdown(
        ["`import jax`, s", "`import icljax` adds, s"], [[result["jax"], result["icljax"]]]
    )


def recurrent() -> str:
    def lines(name: str) -> list[list]:
        found = benchmark("recurrent")[name]
        forward, both = found["forward"], found["both"]
        peers = [n for n in both if n.startswith("PyTorch")]
        best = [min(times[n]["ms"] for n in peers) for times in (forward, both)]
        fastest = [
            min((n for n in peers if mode in n), key=lambda n: both[n]["ms"])
            for mode in ("eager", "compiled")
        ]

        def line(n: str) -> list:
            cells = []
            for times, peer in zip((forward, both), best, strict=True):
                ms, (low, high) = times[n]["ms"], times[n]["ms_range"]
                cells += [f"{ms:.0f} ({low:.0f}–{high:.0f})", f"{peer / ms:.2f}"]
            return [name, n.replace("softmax", "PyTorch's causal softmax"), *cells]

        ours = [n for n in both if n.startswith("icljax")]
        return [*map(line, [*ours, *fastest, *["softmax"] * (name == "delta")])]

    result = benchmark("recurrent")
    header = ["Beside", "", "Forward, ms", "Speed", "Both passes, ms", "Speed"]
    mine = [result[n]["both"]["icljax, one device"]["compile_s"] for n in ("delta", "ridge")]
    worst = max(max(result[n]["errors"].values()) for n in ("delta", "ridge"))
    note = (
        f"\nThis is on an {processor(result['machine'])}. Compiling both passes takes icljax "
        f"{mine[0]} s for delta and {mine[1]} s for ridge.\nEvery version's results and gradients "
        f"are within {worst:.0e} of the recurrence in float64.\n"
    )
    return markdown(header, lines("delta") + lines("ridge")) + note


def recurrent_growth() -> str:
    def line(name: str, short: dict, long: dict) -> list:
        ms, mb = (
            [f"{short[k]:,.0f}", f"{long[k]:,.0f}", f"{long[k] / short[k]:.1f}"]
            for k in ("ms", "mb")
        )
        return [name, *ms, *mb]

    header = ["", "10⁴, ms", "10⁵, ms", "Ratio", "10⁴, MB", "10⁵, MB", "Ratio"]
    return markdown(
        header, (line(n, *sizes) for n, sizes in benchmark("streaming")["growth"].items())
    )


def streams() -> str:
    names = {
        "delta": "`init`, with two delta layers of width 64",
        "ridge": "The same, with ridge layers",
        "online_ridge": "`construct.online_ridge`, with a decay and its error bounds",
    }
    found = benchmark("streaming")["stream"]
    body = ([names[n], r["seconds"], r["peak_mb"], r["kept_kb"]] for n, r in found.items())
    return markdown(["", "s", "Peak MB", "Kept between pieces, kB"], body)
