"""Prompts, a table of models, and comparisons that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import parts

import icljax as icl
from icljax.kernels import RBF, Linear, Matern, Periodic, RationalQuadratic

KEY = jax.random.key(0)


def prompt(n=12, m=3, dim=2, seed=0, dtype=None):
    rng = np.random.default_rng(seed)
    x, query = (rng.normal(size=(size, dim)) / np.sqrt(dim) for size in (n, m))
    y = np.sin(2 * x).sum(1) + 0.2 * rng.normal(size=n)
    return icl.Prompt(*(jnp.asarray(a, dtype) for a in (x, y, query)))


def vectors(outputs=3, n=12, m=3, dim=2, dtype=None):
    """`prompt`, with a different function for each output."""
    numbers = prompt(n, m, dim, dtype=dtype)
    x, y = np.asarray(numbers.x), np.asarray(numbers.y)
    more = (np.cos(j * x).sum(1) - j * x[:, 0] for j in range(1, outputs))
    return numbers.replace(y=np.column_stack([y, *more]))


def classes(count=2, n=12, m=3, dim=2, seed=0, dtype=None):
    """`prompt`, with its labels cut into equally common classes."""
    numbers = prompt(n, m, dim, seed, dtype)
    return numbers.replace(y=(np.argsort(np.argsort(numbers.y)) * count // n).astype(numbers.dtype))


def padded(prompt, extra=3, filler=np.nan):
    """The same prompt, with padding in front of it and behind it."""
    rows = (1, extra - 1)
    x = jnp.pad(prompt.x, (rows, (0, 0)), constant_values=filler)
    y = jnp.pad(prompt.y, (rows, (0, 0))[: prompt.y.ndim], constant_values=filler)
    return icl.Prompt(x, y, prompt.query, jnp.pad(jnp.ones(len(prompt.y), bool), rows))


def _gp(kernel, depth=7, **options):
    return lambda s=1.0, dtype=None: icl.construct.gp(
        kernel(s), 0.5 * s, 2, depth, 16, dtype=dtype, **options
    )


def _least_squares(options):
    return lambda s=1.0, dtype=None: icl.construct.least_squares(2, 6, dtype=dtype, **options(s))


# Each builds a model from one positive number, on which all of its numeric arguments depend.
CONSTRUCTIONS = {
    "gp-normalized": _gp(lambda s: RBF([0.8 * s, 1.1], 1.2 * s)),
    "gp-softmax": _gp(lambda s: RBF(0.8 * s, 1.2 * s), attention="softmax"),
    "gp-kernel": _gp(lambda s: Matern(1.5, s) + Linear(0.1 * s), spectrum=(0.5, 25)),
    "gp-linear": _gp(lambda s: Linear([s, 0.5]), spectrum=(0.5, 25)),
    "gp-momentum": _gp(lambda s: RBF(s), solver="momentum"),  # which has Richardson's layers
    "gp-cg": _gp(
        lambda s: parts.Cauchy(s) * Periodic(3.0 * s) + Linear(0.1), solver="cg", depth=10
    ),
    "gp-wide": _gp(lambda s: RBF([0.8 * s, 1.1]) + Linear(0.1), solver="newton_schulz", depth=9),
    "gp-mixture": lambda s=1.0, dtype=None: icl.construct.gp_mixture(
        [RBF(s), RBF(0.5, s)], [0.5 * s, 0.4], 2, 16, [s, 2], depth=10, dtype=dtype
    ),
    "gp-causal": _gp(lambda s: RBF([0.8 * s, 1.1]) + Linear(0.1), solver="gram_schmidt", depth=11),
    "gp-causal-mixture": lambda s=1.0, dtype=None: icl.construct.gp_mixture(
        [RBF(s), RBF(0.5, s)], [0.5 * s, 0.4], 2, 16, solver="gram_schmidt", depth=11, dtype=dtype
    ),
    "gp-own": lambda s=1.0, dtype=None: icl.construct.gp(
        0.5 * RationalQuadratic(s, 2.0), 0.5, 2, 7, 16, solver=parts.Damped(s), dtype=dtype
    ),
    "cg": _least_squares(lambda s: {"solver": "cg", "ridge": 0.1 * s}),
    "gd": _least_squares(lambda s: {"step_size": 0.5 * s, "ridge": 0.1 * s}),
    "momentum": _least_squares(
        lambda s: {
            "solver": "momentum",
            "momentum": 0.3 * s,
            "ridge": 0.1 * s,
            "preconditioner": [[s, 0.2], [0.2, 0.7]],
        }
    ),
    "chebyshev": _least_squares(lambda s: {"solver": "chebyshev", "spectrum": (0.1 * s, 3)}),
    "whitening": _least_squares(lambda s: {"solver": "whitening", "spectrum": (0.6 * s, 90)}),
    "newton_schulz": _least_squares(lambda s: {"solver": "newton_schulz", "ridge": 0.1 * s}),
    "causal-autoregression": lambda s=1.0, dtype=None: icl.construct.autoregression(
        2, 0.3 * s, 16, dim=2, dtype=dtype
    ),
    "causal-long-autoregression": lambda s=1.0, dtype=None: icl.construct.autoregression(
        2, 0.3 * s, None, decay=0.8 * s, dim=2, dtype=dtype
    ),
    "causal-online-ridge": lambda s=1.0, dtype=None: icl.construct.online_ridge(
        2, 0.3 * s, 0.8 * s, dtype=dtype
    ),
    "causal-online-sgd": lambda s=1.0, dtype=None: icl.construct.online_sgd(
        2, 0.3 * s, 0.8 * s, dtype=dtype
    ),
    "causal-td": lambda s=1.0, dtype=None: icl.construct.temporal_difference(
        2, 3, 0.6 * s, 0.5 * s, 16, dtype=dtype
    ),
    "local": lambda s=1.0, dtype=None: icl.construct.local_polynomial(
        2, 1, 6.1 * s, 16, 3.0, tolerance=1e-2, derivatives=False, products="gated", dtype=dtype
    ),
}

# The same for models of sequences of three symbols.
OF_SYMBOLS = {
    "markov": lambda s=1.0, dtype=None: icl.construct.markov(3, (1, 3, 0), 0.4 * s, dtype=dtype),
}

# And for models of a latent GP. Both take the labels 0 and 1, and stop before they converge.
LATENT = {
    "bernoulli": lambda s=1.0, dtype=None: icl.construct.latent_gp(
        [RBF(s), Linear(s)], "bernoulli", 2, 16, [s, 2], mean=s, steps=2, condition=20, dtype=dtype
    ),
    "poisson": lambda s=1.0, dtype=None: icl.construct.latent_gp(
        RBF(s, 2 * s), "poisson", 2, 16, mean=s, steps=2, condition=200, dtype=dtype
    ),
}


def standard(dtype=None, depth=2, **options):
    return icl.init(KEY, 2, width=8, depth=depth, heads=2, dtype=dtype, **options)


def perturbed(tree, size=0.02, zeros=1.0):
    """Moves every leaf, zeros included."""
    rng = np.random.default_rng(1)

    def move(leaf):
        leaf = jnp.asarray(leaf)
        gain, offset = size * rng.normal(size=(2, *leaf.shape))
        return jnp.asarray(np.asarray(leaf) * (1 + gain) + zeros * offset, leaf.dtype)

    return jax.tree.map(move, tree)


def unjudged(model):
    """Without its target, whose diagnostics take as long to trace as the layers do."""
    return model.replace(target=None)


def made_up(*sizes, **options):
    """A model of the form that `init` gives, with weights from NumPy, so nothing is compiled."""
    rng = np.random.default_rng(1)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        return (0.4 * rng.normal(size=leaf.shape) + 2 * ("scale" in name)) * ("ranges" not in name)

    shapes = jax.eval_shape(lambda: icl.init(KEY, *sizes, **options))
    return jax.device_put(jax.tree.map_with_path(draw, shapes))


def moments(out):
    return jnp.stack([out.mean] if isinstance(out, icl.Point) else [out.mean, out.variance])


def tolerance(dtype):
    return 1e-10 if dtype == np.float64 else 2e-4


def close(actual, expected, tolerance):
    """Compares two trees. A NaN never passes."""
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.shape(b) in ((), np.shape(a))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
