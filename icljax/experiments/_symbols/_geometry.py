"""The shape of the collision graph decides the outcome, where the diversity ρ does not."""

import itertools

import jax
from jax import Array
from matplotlib.figure import Figure

from icljax import symbols
from icljax.experiments._figures import panels
from icljax.experiments._report import Report, Settings, rounded

TASK, TEST, RIDGE = symbols.equality(), ("ABA", "xyx"), 1.0
KERNEL = symbols.FrozenKernel(beta=0.75, key_query=0, value_output=0)  # the plain transformer's


def _grid(template: str, first: str, second: str) -> list[str]:
    return [template.replace("A", a).replace("B", b) for a, b in itertools.product(first, second)]


# The first two have the same count of every symbol, in each template and position.
SETS = {
    "grid": {"ABA": _grid("ABA", "ab", "cd"), "ABB": _grid("ABB", "ef", "gh")},
    "twins": {"ABA": ["aca", "bdb"] * 2, "ABB": _grid("ABB", "ef", "gh")},
    "star": {"ABA": _grid("ABA", "abcdefgh", "i"), "ABB": _grid("ABB", "j", "klmnopqr")},
    "clusters": {
        "ABA": ["aba", "cdc", "efe", "ghg"] * 2,
        "ABB": ["ijj", "kll", "mnn", "opp", "qrr", "stt", "uvv", "wzz"],
    },
}
# The positive template's law. The negative one's is uniform on the same symbols.
LAWS: dict[str, dict] = {"uniform": {}, "zipf": {"zipf": 1.0}, "clustered": {"cluster": 2}}


class Config(Settings):
    draws: int
    n: int = 64
    vocabulary: int = 40


PRESETS = {"smoke": Config(2), "cpu": Config(400), "paper": Config(10_000)}


def run(key: Array, config: Config, report: Report) -> None:
    for name, train in SETS.items():
        found = symbols.certify(TASK, train, TEST, RIDGE, KERNEL)
        graph = symbols.collision_graph(TASK, train, KERNEL)
        numbers = {"diversity": symbols.diversity(train), "score": found.score}
        numbers |= {s: getattr(graph, s) for s in ("edge_rate", "wedge_rate", "spectral_norm")}
        numbers = {field: rounded(value, 3) for field, value in numbers.items()}
        report.add("sets", {"set": name, "verdict": found.verdict} | numbers)
    for name, options in LAWS.items():
        law = symbols.Substitution(config.vocabulary, **options)
        both = {"ABA": law, "ABB": symbols.Substitution(config.vocabulary)}
        draws = [
            symbols.certify(TASK, symbols.sample(k, TASK, config.n, both), TEST, RIDGE, KERNEL)
            for k in jax.random.split(key, config.draws)
        ]
        shares = {"right": [c.score > 0 for c in draws]}
        shares |= {f"certified_{v}": [c.verdict == v for c in draws] for v in ("right", "wrong")}
        report.add("laws", {"law": name, "diversity": round(law.diversity(TASK), 1)}, shares)


def draw(tables: dict, figure: Figure) -> None:
    for axes, found in panels(figure, tables["sets"], sharey=False):
        symbols.collision_graph(TASK, SETS[found["set"]], KERNEL).plot(axes)
        axes.set_title("{set}: ρ = {diversity:g}, score {score:.1e}, {verdict}".format(**found))
