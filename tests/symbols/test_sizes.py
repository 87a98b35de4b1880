import itertools
import tracemalloc

import jax
import numpy as np
import pytest

from icljax import symbols
from icljax._core import limits

KEY, TASK, FRESH = jax.random.key(0), symbols.equality(), ("ABA", "xyx")
MANY, LAW = {"ABA": ["aba"] * 10_000, "ABB": ["abb"] * 10_000}, symbols.Substitution(9)
LONG = np.random.default_rng(0).integers(26, size=(400, 64))


def matches(a, b):
    return (a[:, None] == b[None]).mean(axis=2)


@pytest.mark.parametrize(
    ("memory", "message"),
    [(2**34, "20,000 strings needs about 32 GB"), (2**40, "takes 400,000,000 pairs of strings")],
)
def test_too_many_strings_are_refused_with_the_estimate(memory, message, monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: memory)
    with pytest.raises(ValueError, match=message):
        symbols.certify(TASK, MANY, FRESH, 0.1, lambda a, b: pytest.fail("It began."))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: symbols.abstract(TASK, MANY, FRESH, 0.1, "B"), "20,000 strings"),
        (lambda: symbols.collision_graph(TASK, MANY), "graph of 20,000"),
        (lambda: symbols.check_symmetry(matches, ["aba"] * 20_000), "20,000 strings"),
        (lambda: symbols.FrozenKernel()(["aba"] * 20_000), "20,000 strings of 3"),
        (lambda: symbols.FrozenKernel(samples=8)(np.tile(LONG, (20, 1))), "comparisons"),
        (lambda: symbols.FrozenKernel(samples=128)(LONG), "products"),
        (lambda: symbols.FrozenKernel(samples=10**12)(["aba"]), "GB.*Lower samples"),
        (lambda: symbols.Substitution(10**12), "alphabet"),
        (lambda: LAW.fresh(10**30), "alphabet"),
        (lambda: symbols.sample(KEY, TASK, 10**12, LAW), "1,000,000,000,000 strings"),
        (lambda: symbols.sampled_costs(KEY, TASK, 2, LAW, FRESH, 1, samples=10**12), "fits"),
        (lambda: symbols.sampled_costs(KEY, TASK, 5000, LAW, FRESH, 1, samples=10**4), "pairs"),
        (lambda: symbols.sample(KEY, {("A", i): 1 for i in range(5000)}, 2, LAW), "5,000 templ"),
        (lambda: symbols.init(KEY, 10, 3, width=10**6), "GB.*Lower width"),
        (lambda: symbols.init(KEY, 10**12, 3), "GB.*vocabulary"),
    ],
)
def test_oversized_jobs_are_refused(call, message, monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 2**36)
    with pytest.raises(ValueError, match=f"{message}.*ICLJAX_NO_LIMITS"):
        call()


def peak(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_linear_in_the_length_of_the_strings():
    def certify(length):
        texts = ["".join(pair) * (length // 2) for pair in itertools.permutations("abc", 2)]
        template = "AB" * (length // 2)
        symbols.certify({template: 1}, {template: texts}, (template, texts[0]), 1, matches)

    certify(2)
    assert peak(lambda: certify(4000)) < 4000**2 / 2


def test_the_estimate_covers_what_certify_holds(monkeypatch):
    task = {"ABp": 1, "AAq": -1}
    train = symbols.sample(KEY, task, 256, symbols.Substitution([*range(20), "p", "q"]))

    def certify():
        symbols.certify(task, train, ("ABp", "xyp"), 0.1)

    certify()
    held = peak(certify)
    monkeypatch.setattr(limits, "_memory", lambda: 2 * held)
    certify()
    monkeypatch.setattr(limits, "_memory", lambda: held)
    with pytest.raises(ValueError, match="Certifying 256 strings needs"):
        certify()
