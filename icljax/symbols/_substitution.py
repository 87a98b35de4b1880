"""Laws that give wildcards their values, and data drawn from them."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_count, check_memory
from icljax.symbols._templates import Template, Text, Tokens, checked, literals, tokens, wildcards

_MOST_TOKENS = 10**8


@dataclasses.dataclass(frozen=True, init=False)
class Substitution:
    """A law that draws a symbol for each wildcard. The symbols differ, and none is a literal.

    Attributes:
        alphabet: The symbols, or a number n for `range(n)`.
        zipf: The i-th symbol has a weight of i^−zipf. At 0 the law is uniform.
        cluster: Cuts the alphabet into runs of this many symbols. A string keeps to one run.

    >>> law = icl.symbols.Substitution(100)
    >>> print(round(law.diversity({"ABA": 1})), law.fresh(2).alphabet)
    50 (100, 101)
    """

    alphabet: Tokens
    zipf: float
    cluster: int | None

    def __init__(self, alphabet: int | Text, zipf: float = 0.0, cluster: int | None = None):
        if isinstance(alphabet, int | np.integer):
            alphabet = range(checks.integer("alphabet", alphabet))
        if isinstance(alphabet, range):  # check its size before it is written out
            size = (alphabet.stop - alphabet.start) // alphabet.step
            _check_tokens("This alphabet", size, "symbols")
        alphabet = tokens(alphabet)
        if not alphabet or len(set(alphabet)) < len(alphabet):
            raise ValueError("The alphabet must list at least one symbol, and each only once.")
        checks.nonnegative("zipf", zipf)
        if cluster is not None and len(alphabet) % checks.integer("cluster", cluster):
            raise ValueError(f"cluster={cluster} must divide the {len(alphabet)} symbols.")
        vars(self).update(alphabet=alphabet, zipf=zipf, cluster=cluster)

    def fresh(self, size: int) -> "Substitution":
        """A uniform law on `size` integers, none of which is in this alphabet."""
        start = 1 + max((s for s in self.alphabet if isinstance(s, int | np.integer)), default=-1)
        return Substitution(range(start, start + checks.integer("size", size)))

    def diversity(self, labels: Mapping) -> float:
        """ρ: one over the greatest chance that a template gives some symbol to a wildcard."""
        most = max(self._chances(template).max() for template in checked(labels))
        return float(1 / most) if most else np.inf

    def _weights(self, template: Template) -> np.ndarray:
        """Each symbol's weight, in one row for each cluster. The template's literals have none."""
        banned = set(literals(template))
        usable = np.array([symbol not in banned for symbol in self.alphabet])
        weights = usable * np.arange(1.0, len(usable) + 1) ** -self.zipf
        weights = weights.reshape(-1, self.cluster or len(weights))
        if not _tail_sums(weights, count := len(wildcards(template)))[-1].any():
            raise ValueError(
                f"{template!r} needs {count} different symbols that are not its literals, and the "
                f"{'clusters have' if self.cluster else 'alphabet has'} too few."
            )
        return weights

    def _chances(self, template: Template) -> np.ndarray:
        """The chance that a string of this template uses each symbol."""
        weights, count = self._weights(template), len(wildcards(template))
        after, before = _tail_sums(weights, count), _tail_sums(weights[:, ::-1], count)[..., ::-1]
        others = sum(before[k, :, :-1] * after[count - 1 - k, :, 1:] for k in range(count))
        return weights * others / after[-1, :, 0].sum()

    def _draw(self, rng: np.random.Generator, template: Template, n: int) -> list[Tokens]:
        """Draws each string's set of symbols in the alphabet's order, and then shuffles them."""
        names, weights = wildcards(template), self._weights(template)
        sums, chosen = _tail_sums(weights, len(names)), np.zeros((n, len(names)), int)
        clusters = rng.choice(len(weights), n, p=sums[-1, :, 0] / sums[-1, :, 0].sum())
        used, sizes = np.unique(clusters, return_counts=True)
        groups = np.split(np.argsort(clusters, stable=True), np.cumsum(sizes))
        for cluster, rows in zip(used, groups[:-1], strict=True):
            start = np.zeros(len(rows), int)
            for column, tail in enumerate(sums[:0:-1, cluster]):
                start = np.searchsorted(-tail, -tail[start] * rng.random(len(rows)))
                chosen[rows, column] = cluster * weights.shape[1] + start - 1
        values = ([self.alphabet[i] for i in row] for row in rng.permuted(chosen, axis=1))
        maps = (dict(zip(names, row, strict=True)) for row in values)
        return [tuple(given.get(t, t) for t in tokens(template)) for given in maps]


# Each is one for all the templates, or a dict with one for each.
Counts: TypeAlias = int | Mapping
Law: TypeAlias = Substitution | Mapping


def sample(key: PRNGKeyArray, labels: Mapping, n: Counts, law: Law) -> dict[Template, list[Tokens]]:
    """Strings of each template, as `certify` and `tokenize` take them. This runs outside jit.

    Args:
        key: Decides the strings.
        labels: The task.
        n: A total, which the templates share as equally as they can, or a dict of their counts.
        law: A `Substitution`, or a dict with one for each template.

    >>> law = icl.symbols.Substitution("xy")
    >>> icl.symbols.sample(jax.random.key(0), {"AAx": 1}, 2, law)
    {'AAx': [('y', 'y', 'x'), ('y', 'y', 'x')]}
    """
    return draw(generator(key), checked(labels), n, law)


def generator(key: PRNGKeyArray) -> np.random.Generator:
    checks.key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def draw(rng: np.random.Generator, labels: Mapping, n: Counts, law: Law) -> dict:
    found, wanted = {}, counts(labels, n)
    total = sum(count * len(tokens(template)) for template, count in wanted.items())
    _check_tokens(f"Drawing {sum(wanted.values()):,} strings", total, "tokens")
    for template, count in wanted.items():
        own = law.get(template) if isinstance(law, Mapping) else law
        if not isinstance(own, Substitution):
            kind = type(own).__name__
            raise ValueError(f"The law of {template!r} must be a Substitution; got {kind}.")
        found[template] = own._draw(rng, template, count)
    return found


def counts(labels: Mapping, n: Counts) -> dict:
    if not isinstance(n, Mapping):
        share, extra = divmod(checks.integer("n", n), len(labels))
        return {template: share + (i < extra) for i, template in enumerate(labels)}
    for template in n:
        checks.one_of("A template in n", template, labels)
    return {template: checks.integer("A count", count, 0) for template, count in n.items()}


def _check_tokens(job: str, count: int, unit: str) -> None:
    check_memory(job, 100 * count, "Use fewer.")  # each is a Python object, in a tuple or a set
    check_count(job, count, unit, _MOST_TOKENS, "Use fewer.")


def _tail_sums(weights: np.ndarray, count: int) -> np.ndarray:
    """Entry (k, row, i) sums the products of k different weights from place i on."""
    sums = np.zeros((count + 1, len(weights), weights.shape[1] + 1))
    sums[0] = 1
    for k in range(count):
        sums[k + 1, :, :-1] = np.cumsum((weights * sums[k, :, 1:])[:, ::-1], axis=1)[:, ::-1]
    return sums
