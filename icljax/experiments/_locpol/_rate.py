"""Risk against n on Hölder functions, for the direct estimator and the constructed transformer."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from matplotlib.figure import Figure

import icljax as icl
from icljax import construct, priors, reference
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Settings, where

NOISE, BOUND, QUERIES = 0.3, 5.0, 4
PARTS = ("risk", "bias", "variance")
# The smoothness α, d, the degree, the bandwidth's constant, and the least n. The degree is ⌊α⌋,
# which is also the paper's ⌈α⌉ except for α = 1.5.
CASES = (
    (1, 1, 1, 1.0, 2**6),
    (1.5, 1, 1, 1.25, 2**6),
    (1.5, 1, 2, 1.25, 2**6),
    (2, 1, 2, 1.5, 2**6),
    (2, 2, 2, 2.0, 2**8),
    (3, 3, 3, 2.0, 2**10),
)


class Config(Settings):
    tasks: int
    transformer_tasks: int
    transformer_longest: int
    cases: tuple = CASES
    factors: tuple[int, ...] = (1, 4, 16, 64)


PRESETS = {
    "smoke": Config(8, 8, 64, CASES[:1], (1, 2)),
    "cpu": Config(384, 48, 2**14),
    "paper": Config(4096, 4096, 2**16, factors=(1, 2, 4, 8, 16, 32, 64)),
}


def run(key: Array, config: Config, report: Report) -> None:
    for alpha, dim, degree, scale, least in config.cases:
        prior, keys = priors.Holder(dim, NOISE, alpha), jax.random.split(key, config.tasks)
        case = {"case": f"α = {alpha}, d = {dim}, degree {degree}"}
        found: dict[str, dict] = {}
        for n in (least * factor for factor in config.factors):
            bandwidth = reference.rate_bandwidth(n, alpha, dim, scale)
            scores = {"direct": _scores(None, prior, keys, bandwidth, degree, n)}
            if n <= config.transformer_longest:
                model = construct.local_polynomial(
                    dim, degree, bandwidth, n, BOUND, tolerance=1e-5, derivatives=False
                )
                fewer = keys[: config.transformer_tasks]
                scores["transformer"] = _scores(model, prior, fewer, bandwidth, degree, n)
            for method, values in scores.items():
                report.add("risk", case | {"method": method, "n": n}, values)
                found.setdefault(method, {})[n] = values
        theory = round(-2 * alpha / (2 * alpha + dim), 3)
        for method, part in itertools.product(found, PARTS):
            labels = case | {"method": method, "part": part, "theory": theory}
            report.add_slope("slope", labels, {n: v[part] for n, v in found[method].items()})


@functools.partial(jax.jit, static_argnums=(4, 5))
def _scores(
    model: icl.Transformer | None,
    prior: priors.Holder,
    keys: Array,
    bandwidth: Array,
    degree: int,
    n: int,
) -> dict[str, Array]:
    """At queries in [−¼, ¼]^d. The squared bias is the risk with the noise taken out."""

    def one(key: Array) -> dict[str, Array]:
        def inputs(key: Array, shape: tuple, dtype: DTypeLike) -> Array:
            return prior._inputs(key, shape, dtype).at[n:].divide(4)

        noisy, clean = (
            prior.replace(inputs=inputs, noise=s).sample(key, n, QUERIES) for s in (NOISE, 0)
        )

        def fit(y: Array) -> tuple[Array, Array, Array]:
            prompt = noisy.prompt.replace(y=y)
            direct = reference.local_polynomial(degree, bandwidth, prompt)
            out = direct if model is None else icl.predict(model, prompt)
            return out.mean, out.ok, jnp.abs(out.mean - direct.mean)

        (mean, smooth), ok, distance = jax.vmap(fit)(jnp.stack([noisy.prompt.y, clean.prompt.y]))
        errors = mean - noisy.truth, smooth - noisy.truth, mean - smooth
        squares = {part: jnp.mean(e**2) for part, e in zip(PARTS, errors, strict=True)}
        return squares | {"ok": ok.mean(), "distance": distance.max()}

    return jax.lax.map(one, keys)


def draw(tables: dict, figure: Figure) -> None:
    direct, constructed = (where(tables["risk"], method=m) for m in ("direct", "transformer"))
    for axes, part in panels(figure, PARTS, sharey=False):
        plot(axes, constructed, "n", part, "case", color="k", linestyle="", marker="x", label=None)
        plot(axes, direct, "n", part, "case")
        axes.set_ylabel("bias²" if part == "bias" else part)
        axes.set_title("Lines: direct. Crosses: transformer")
