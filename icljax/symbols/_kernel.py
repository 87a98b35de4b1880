"""Kernels on strings. Each maps integer arrays of shapes (m, T) and (n, T) to an (m, n) matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np

from icljax._core import checks
from icljax._core.limits import check_count, check_memory
from icljax.symbols import _moments
from icljax.symbols._templates import Text, pattern, tokens

LONGEST_EXACT, LONGEST = 5, 64
_MOST_PAIRS, _MOST_COMPARISONS, _MOST_PRODUCTS = 10**8, 10**11, 10**13


@dataclasses.dataclass(frozen=True)
class FrozenKernel:
    """The kernel of a wide attention layer at its random start, then random cosine features.

        C(x, x′)ⱼₗ = 1[xⱼ = x′ₗ] + gamma²·1[j = l]
        P(x)ᵢⱼ = softmaxⱼ(beta·(g[xⱼ] + gamma·hⱼ) + key_query·C(x, x)ᵢⱼ)
        J(x, x′) = (E tr[P·C·P′ᵀ] + value_output²·tr[EP·C·EP′ᵀ])/T
        K(x, x′) = exp(J(x, x′) − J(x, x)/2 − J(x′, x′)/2)

    Each g and h is −√3, 0 or √3, with chances 1/6, 2/3 and 1/6. The expectation is exact, which
    limits strings to 5 tokens. The result is a NumPy array of float64.

    Attributes:
        beta: The size of the random scores.
        gamma: The size of the position embeddings.
        key_query, value_output: The two identity multipliers.
        samples: For strings of up to 64 tokens: average over this many fixed draws of h, and
            drop the joint effects of symbols that two different strings share. The kernel stays
            positive semi-definite and exactly symmetric, so its certificates hold.

    >>> print(icl.symbols.FrozenKernel()(["aba"], ["cdc", "aca"]).round(6))
    [[0.223087 0.646226]]
    """

    beta: float = 1.0
    gamma: float = 1.0
    key_query: float = 1.0
    value_output: float = 1.0
    samples: int | None = None

    def __post_init__(self) -> None:
        for name in ("beta", "gamma", "key_query", "value_output"):
            checks.finite(name, getattr(self, name))
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.samples is not None:
            checks.integer("samples", self.samples)

    def __call__(self, a: Iterable[Text], b: Iterable[Text] | None = None) -> np.ndarray:
        a, b = as_numbers(a, a if b is None else b)
        length, limit = a.shape[1], LONGEST_EXACT if self.samples is None else LONGEST
        if length > limit:
            advice = "Use FrozenKernel(samples=128)" if length <= LONGEST else "Bring your own"
            raise ValueError(f"This kernel takes at most {limit} tokens, not {length}. {advice}.")
        job = f"The kernel between {len(a):,} and {len(b):,} strings of {length} tokens"
        check_pairs(job, (len(a) - 1) * (len(b) - 1), 7, length)  # certify adds its test string
        _, first, inverse = np.unique(_joint_codes(a, b), return_index=True, return_inverse=True)
        if self.samples is not None:
            _check_draws(job, self.samples, {*map(pattern, [*a.tolist(), *b.tolist()])}, len(first))
        examples = zip(a[first // len(b)].tolist(), b[first % len(b)].tolist(), strict=True)
        values = np.array([_value(self, min(pattern(x + z), pattern(z + x))) for x, z in examples])
        return values[inverse].reshape(len(a), len(b))


def check_symmetry(kernel: Callable, strings: Iterable[Text]) -> None:
    """Raises if renaming the symbols of these strings changes the kernel between them."""
    (numbers,) = as_numbers(strings)
    check_pairs(f"Checking a kernel on {len(numbers):,} strings", len(numbers) ** 2, 4)
    before, eps = evaluate(kernel, numbers, numbers)
    rng, count = np.random.default_rng(0), numbers.max() + 1
    for names in (np.roll(np.arange(count), 1), rng.permutation(2 * count), rng.permutation(count)):
        change = np.abs(evaluate(kernel, names[numbers], names[numbers])[0] - before).max()
        if change > 64 * eps * np.abs(before).max():
            raise ValueError(f"Renaming the symbols changes the kernel, by {change:.2g}.")


def evaluate(kernel: Callable, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the kernel's matrix in float64, and the precision of the type that it came in."""
    matrix = np.asarray(kernel(a, b))
    if matrix.shape != (len(a), len(b)) or not np.isfinite(matrix).all():
        raise ValueError(
            f"For strings of shapes {a.shape} and {b.shape}, the kernel must return finite numbers "
            f"of shape {len(a), len(b)}; got shape {matrix.shape}."
        )
    dtype = np.float64 if matrix.dtype.kind in "biu" else matrix.dtype
    return matrix.astype(float), float(jnp.finfo(dtype).eps)


def or_default(kernel: Callable | None, numbers: np.ndarray) -> Callable:
    """The default kernel, or the user's once it is checked on up to 64 of these strings."""
    if kernel is None or type(kernel) is FrozenKernel:
        return kernel or FrozenKernel()
    if not callable(kernel):
        raise ValueError(f"kernel must be a function of two arrays of strings; got {kernel!r}.")
    check_symmetry(kernel, numbers[:: -(-len(numbers) // 64)])
    return kernel


def as_numbers(*lists: Iterable[Text]) -> list[np.ndarray]:
    """Lists of strings as arrays in which equal symbols have equal numbers."""
    if any(isinstance(strings, str) for strings in lists):
        raise ValueError("A kernel takes lists of strings, such as ['aba'].")
    number: dict = {}
    rows = [[[number.setdefault(s, len(number)) for s in tokens(x)] for x in xs] for xs in lists]
    lengths = {len(row) for each in rows for row in each}
    if len(lengths) != 1 or 0 in lengths or not all(rows):
        raise ValueError(f"A kernel needs strings of one length; got lengths {sorted(lengths)}.")
    return list(map(np.array, rows))


def check_pairs(job: str, pairs: int, matrices: int, length: int = 1) -> None:
    """Refuses a job that compares too many strings. It keeps `matrices` numbers for each pair."""
    check_memory(job, 8 * matrices * pairs, "Use fewer strings.")
    check_count(job, pairs, "pairs of strings", _MOST_PAIRS, "Use fewer strings.")
    advice = "Use fewer or shorter strings."
    check_count(job, pairs * length**2, "comparisons of tokens", _MOST_COMPARISONS, advice)


def _check_draws(job: str, samples: int, patterns: set, overlaps: int) -> None:
    """Refuses a sampled kernel that is too costly.

    Features are drawn once for each pattern if all fit in the cache, and otherwise once for each
    way in which two strings overlap. Each overlap also multiplies two sets of features.
    """
    advice, length = "Lower samples, or use fewer or shorter strings.", len(min(patterns))
    features = samples * (2 * max(map(max, patterns)) + 3) * length**2
    check_memory(job, 8 * features * (4 + min(len(patterns), _moments.KEPT)), advice)
    draws = len(patterns) if len(patterns) <= _moments.KEPT else overlaps
    # A draw has Python's overhead too, which is worth about a million products.
    products = overlaps * features * length + draws * (_moments.INNER * features + 10**6 * samples)
    check_count(job, products, "products", _MOST_PRODUCTS, advice)


def _joint_codes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A number for each pair of strings, equal for pairs that a renaming makes equal."""
    length = a.shape[1]
    left, right = (
        np.unique((x[:, :, None] == x[:, None]).argmax(2), axis=0, return_inverse=True)[1].ravel()
        for x in (a, b)
    )
    codes = left[:, None] * (right.max() + 1) + right
    for column in b.T:
        if codes.max() > 2**55:
            codes = np.unique(codes, return_inverse=True)[1].reshape(codes.shape)
        match = np.zeros(codes.shape, np.int8)
        for place in range(length):
            match[a[:, place, None] == column] = place + 1
        codes = codes * (length + 1) + match
    return codes


@functools.lru_cache(maxsize=2**16)
def _value(kernel: FrozenKernel, joint: tuple) -> float:
    a, b = joint[: len(joint) // 2], joint[len(joint) // 2 :]
    own = _inner(kernel, a, a) + _inner(kernel, pattern(b), pattern(b))
    return math.exp(_inner(kernel, a, b) - own / 2)


@functools.lru_cache(maxsize=2**12)
def _inner(kernel: FrozenKernel, a: tuple, b: tuple) -> float:
    """J(a, b)."""
    layer = _moments.Layer(kernel.beta, kernel.gamma, kernel.key_query, kernel.samples)
    shared, c = sorted(set(a) & set(b)), _moments.overlap(layer, a, b)
    left, right = (
        _moments.given(layer, pattern(x), tuple(pattern(x)[x.index(s)] for s in shared))
        for x in (a, b)
    )
    means = _moments.mean(layer, pattern(a)).T @ _moments.mean(layer, pattern(b))
    total = np.sum(c * (left.T @ right + kernel.value_output**2 * means))
    return float(total + (_moments.remainder(layer, pattern(a)) if a == b else 0)) / len(a)
