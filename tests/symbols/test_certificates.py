import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, special, stats

from icljax import symbols
from icljax.experiments._symbols._certificates import random_instance
from icljax.symbols._abstraction import Abstraction
from icljax.symbols._probability import order_statistic
from icljax.symbols._substitution import draw, generator

TASK, FRESH = symbols.equality(), ("ABA", "xyx")
SETS = {
    "free": "ABA aba cdc efe ghg, ABB ipp jkk lmm noo",
    "sparse": "ABA aba cdc efe ghg, ABB ibb jkk lmm noo",
    "grid": "ABA aca ada bcb bdb, ABB egg ehh fgg fhh",
    "twin": "ABA aca aca bdb bdb, ABB egg ehh fgg fhh",
    "clash": "ABAe acae adae bcbe bdbe, ABBa egga ehha fgga fhha",
    "star": "ABA aba cbc dbd ibi, ABB egg ehh ejj ekk",
    "tag": "ABAp abap cbcp dbdp ibip, ABBq eggq ehhq ejjq ekkq",
    "echo": "ABAB abab cbcb dbdb ibib, ABBB eggg ehhh ejjj ekkk",
}
# From an independent implementation. The set (* for the plain kernel), ridge and test string; then
# in millionths: the ideal, collision-free and fitted scores, and each interval's centre and radius.
REFERENCE = """
free 0.1 xyx 14323 11572 11572 11572 0 11572 0 11572 0 11572 0 11572 0
sparse 1 xyx 1442 1407 1409 1408 123 1407 486 1407 127 1409 2 1409 2
grid 1 xyx 1442 1407 1385 1396 836 1407 1735 1407 1874 1385 82 1385 82
grid 1 aga 1442 1407 33657 33929 1541 34202 3561 34202 4874 34179 1863 34179 1863
grid 0.1 xyx 14323 11572 10272 10893 44067 11572 115980 11572 177016 10082 35936 10082 35936
twin 0.1 xyx 14323 11572 -3916 3486 53473 11572 155256 11572 301343 -8694 56438 -8694 56438
grid* 1 xyx 169 166 164 165 1411 166 2801 166 2952 164 103 164 103
twin* 1 xyx 169 166 -165 1 1594 166 3168 166 3484 -174 132 -174 132
clash 1 xyxe 21969 21556 17665 17749 759 17833 4086 17833 3867 17639 94 17667 74
star 0.1 xyx 14323 11572 10733 11135 28138 11572 62641 11572 67151 10657 13529 10657 13529
tag 0.1 xyxp 199996 170894 158772 164525 39430 170894 85016 170894 91771 157699 20264 157699 20264
echo 0.1 xyxy 37467 34611 -2744 15175 43693 34611 111200 34611 123765 -10492 37694 -10492 37694
"""


def strings(name):
    return {words[0]: words[1:] for words in map(str.split, SETS[name].split(","))}


def matches(a, b):
    """Counts the positions at which two strings agree."""
    return (a[:, None] == b[None]).sum(axis=2)


@pytest.mark.parametrize("line", REFERENCE.strip().splitlines())
def test_reference_values(line):
    name, ridge, text, *expected = line.split()
    train, kernel = strings(name.strip("*")), symbols.FrozenKernel(0.75, 1, 0, 0)
    labels, test = dict(zip(train, (1, -1), strict=True)), (next(iter(train)), text)
    found = symbols.certify(labels, train, test, float(ridge), kernel if "*" in name else None)
    numbers = [found.ideal, found.collision_free, found.score]
    for low, high in found.intervals.values():
        numbers += [(low + high) / 2, (high - low) / 2]
    np.testing.assert_allclose(numbers, 1e-6 * np.array(expected, float), atol=1e-6, rtol=0)
    if "*" in name:
        assert found.verdict == {"grid*": "right", "twin*": "wrong"}[name]


def test_random_instances_stay_inside_every_interval_whatever_the_symbols_names():
    rng, verdicts = np.random.default_rng(0), set()
    for index in range(300):
        labels, train, test, ridge, kernel = random_instance(rng)
        found = symbols.certify(labels, train, test, ridge, kernel)
        assert found.interval[0] <= found.score <= found.interval[1]
        assert found.label * found.score >= found.guaranteed_margin
        assert found.costs["ANOVA"] <= min(found.costs["DEG"], found.costs["BD"]) + 1e-9
        verdicts.add(found.verdict)
        if index < 30:

            def renamed(text):
                return [s if isinstance(s, str) else f"s{1000 - s}" for s in text]

            train = {template: list(map(renamed, texts)) for template, texts in train.items()}
            assert (
                symbols.certify(labels, train, (test[0], renamed(test[1])), ridge, kernel) == found
            )
    assert verdicts == {"right", "wrong", "undecided"}


def test_a_float32_kernel_never_certifies_a_score_that_is_zero():
    """With one template and balanced twins of opposite sign, every score is rounding."""
    labels, train = {"Ap": 1, "Aq": -1}, {"Ap": ["ap", "bp", "cp"], "Aq": ["aq", "bq", "cq"]}

    def blind(a, b):
        wobble = 1 + 2e-7 * (matches(a[:, 1:], b[:, 1:]) > 0)
        return ((1 + matches(a[:, :1], b[:, :1])) * wobble).astype(np.float32)

    for ridge in (1, 1e-3, 1e-7):
        found = symbols.certify(labels, train, ("Ap", "xp"), ridge, blind)
        assert found.score > 0
        assert found.verdict == "undecided"
        low, high = symbols.a_priori_interval(
            labels, 6, "Ap", ridge, diversity=np.inf, kernel=blind
        )
        assert low < 0 < high


def test_your_own_kernel_is_checked():
    found = symbols.certify(TASK, strings("grid"), ("ABA", "aga"), 0.1, matches)
    assert found.interval[0] <= found.score <= found.interval[1] < np.inf
    for kernel, message in [
        (lambda a, b: a @ b.T, "Renaming"),
        (lambda a, b: 1.0 - matches(a, b), "semi-definite"),
        (lambda a, b: matches(a, b)[0], "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            symbols.certify(TASK, strings("grid"), FRESH, 0.1, kernel)


def test_the_graph():
    graph = symbols.collision_graph(TASK, strings("grid"))
    assert graph.degrees.tolist() == [2] * 8
    assert (graph.edge_rate, graph.wedge_rate) == pytest.approx((2 / 7, 2 / 42))
    np.testing.assert_allclose(graph.block_densities, np.eye(2) / 2)
    assert graph.weights[0, 1] == pytest.approx(0.646226 - 0.223087, abs=2e-6)
    assert graph.spectral_norm == pytest.approx(graph.weights.sum(axis=1).max())
    assert len(graph.plot(Figure().subplots()).collections[0].get_segments()) == 8
    clash = symbols.collision_graph({"ABAe": 1, "ABBa": -1}, strings("clash"))
    assert clash.edges[0, 7]  # through a wildcard that takes the other's literal
    assert clash.weights[0, 7] < 0
    assert symbols.diversity(strings("grid")) == symbols.diversity(strings("twin")) == 2


def test_the_a_priori_interval():
    low, high = symbols.a_priori_interval(
        TASK, 128, "ABA", 0.1, rates=(2 / 5000, 4 / 5000**2, 0), deviation=0.776913
    )
    assert ((low + high) / 2, (high - low) / 2) == pytest.approx((0.014111, 0.003011), abs=1e-6)
    task, law = {"ABp": 1, "AAq": -1}, symbols.Substitution([*range(3000), "p", "q"])
    low, high = symbols.a_priori_interval(task, 32, "ABp", 1.0, diversity=law.diversity(task))
    sets = (symbols.sample(key, task, 32, law) for key in jax.random.split(jax.random.key(0), 60))
    scores = np.array([symbols.certify(task, t, ("ABp", "xyp"), 1.0).score for t in sets])
    assert low > 0
    assert np.mean((low < scores) & (scores < high)) >= 0.9


@pytest.mark.parametrize("cluster", [None, 2])
def test_the_a_priori_interval_certifies_a_thousand_symbols_and_holds(cluster):
    """In clusters of two, strings that collide share both symbols, which is the worst case."""
    law, rng = symbols.Substitution(1000, cluster=cluster), generator(jax.random.key(2))
    low, high = symbols.a_priori_interval(TASK, 64, "ABA", 0.03, diversity=law.diversity(TASK))
    scores = [symbols.certify(TASK, draw(rng, TASK, 64, law), FRESH, 0.03).score for _ in range(60)]
    assert 0 < low < min(scores) <= max(scores) < high < 2 * max(scores)


def test_the_a_priori_radius_in_a_case_that_can_be_summed_by_hand():
    """Two strings of one wildcard collide with chance p = 1/ρ, which moves the kernel by 1."""
    options = {"diversity": 1e4, "failure": 0.2, "kernel": lambda a, b: 1.0 + (a == b.T)}
    low, high = symbols.a_priori_interval({"A": 1}, 2, "A", 0.5, **options)
    c, p = optimize.brentq(lambda c: c - special.expit(-3 * c), 0, 1), 1e-4
    w = c * (1 - c)
    v = 1 / (1 / w + 3)
    q = c * (v + v / w * c) / 4
    edge, x = 2 * v * c + 2 * q, 2 * p
    mean, variance = 2 * p * edge + 2 * q * x**2, 2 * p * edge**2 + 2 * (x * edge) ** 2
    spread = variance**0.5 + q * (2 * (6 * x**2 + 18 * x**3 + 9 * x**4)) ** 0.5
    assert ((low + high) / 2, (high - low) / 2) == pytest.approx((2 * c, mean + 2 * spread), 1e-6)


def test_sampled_costs_hold_on_fresh_draws():
    law, keys = symbols.Substitution(100), jax.random.split(jax.random.key(1), 100)
    found = symbols.sampled_costs(jax.random.key(0), TASK, 16, law, FRESH, 0.1, samples=60)
    fresh = [symbols.certify(TASK, symbols.sample(k, TASK, 16, law), FRESH, 0.1) for k in keys]
    assert 0.85 < np.mean([c.costs["CS"] <= found.costs["CS"] for c in fresh]) < 1
    rank, level = order_statistic(60, 0.1, 0.95)
    assert level == found.confidence == pytest.approx(stats.beta.sf(0.9, rank, 61 - rank))
    assert stats.beta.sf(0.9, rank - 1, 62 - rank) < 0.95 < level
    with pytest.raises(ValueError, match="at least 29 samples"):
        order_statistic(28, 0.1, 0.95)


def test_a_tag_helps_and_an_echo_hurts():
    tag = symbols.abstract(TASK, strings("star"), FRESH, 0.1, {"ABA": "p", "ABB": "q"})
    assert (tag.gain, tag.extra_cost) == pytest.approx((0.186, 0.045), abs=1e-3)
    assert (tag.helps, tag.surely_helps, tag.after.verdict) == (True, True, "right")
    echo = symbols.abstract(TASK, strings("star"), FRESH, 0.1, "B")
    assert not echo.helps
    assert echo.after.score < 0 < echo.before.score


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"ABA": ["abb"]}}, "does not fit"),
        ({"train": {"ABA": "aba"}}, "list of strings"),
        ({"train": {"ABC": ["abc"]}}, "template in train"),
        ({"train": {}}, "no strings"),
        ({"test": "xyx"}, "template, string"),
        ({"test": ("ABA", "xyxy")}, "does not fit"),
        ({"ridge": 0}, "positive"),
        ({"labels": {"ABA": 1, "ABB": 0}}, r"\+1 or −1"),
        ({"labels": {"ABA": 1, "AB": -1}}, "one length"),
    ],
)
def test_refusals(changes, message):
    arguments = {"labels": TASK, "train": strings("grid"), "test": FRESH, "ridge": 1}
    with pytest.raises(ValueError, match=message):
        symbols.certify(**arguments | changes)


def certificate(ideal, *costs):
    intervals = {str(cost): (ideal - cost, ideal + cost / 2) for cost in costs}
    return symbols.Certificate(ideal, ideal, ideal, 1, intervals)


def test_the_best_cost_sets_the_guaranteed_margin():
    assert certificate(5, 1, 3).guaranteed_margin == 4


def test_a_prompt_surely_helps_only_if_it_gains_more_than_both_costs():
    found = [Abstraction(certificate(0, 1), certificate(gain, 2)) for gain in (0.5, 2, 4)]
    assert [a.helps for a in found] == [False, True, True]
    assert [a.surely_helps for a in found] == [False, False, True]


def test_the_least_diverse_template_sets_the_diversity():
    assert symbols.diversity({"AB": ["ab", "ac", "ad", "ef"], "AA": ["aa", "bb"]}) == 4 / 3


def test_a_diversity_stands_for_the_union_bounds():
    """Two wildcards and two literals. Each string's symbols may meet the other's, or a literal."""
    arguments = {"ABp": 1, "AAq": -1}, 32, "ABp", 1.0
    rates = (2 + 2 + 2) / 500, (2 + 4**2 / 500) / 500, 2 / 500
    found = symbols.a_priori_interval(*arguments, diversity=500)  # too low to rule out literals
    assert found == pytest.approx(symbols.a_priori_interval(*arguments, rates=rates))


def test_the_fewest_samples_give_their_largest_cost():
    law, key = symbols.Substitution(6, zipf=1), jax.random.key(0)
    options = {"failure": 0.5, "confidence": 0.85, "samples": 3}
    found, rng = symbols.sampled_costs(key, TASK, 16, law, FRESH, 0.1, **options), generator(key)
    costs = [symbols.certify(TASK, draw(rng, TASK, 16, law), FRESH, 0.1).costs for _ in range(3)]
    assert found.costs["CS"] == max(cost["CS"] for cost in costs)
    assert found.costs["best"] == max(min(cost.values()) for cost in costs)
