"""One prompt that gives the class away, one that can hurt, and a blind one that helps."""

import itertools

import jax
from jax import Array
from matplotlib.figure import Figure

from icljax import symbols
from icljax.experiments._figures import panels
from icljax.experiments._report import Report, Settings

TASK, TEST, RIDGE = symbols.equality(), ("ABA", "xyx"), 0.1
STAR = {"ABA": ["aba", "cbc", "dbd", "ibi"], "ABB": ["egg", "ehh", "ejj", "ekk"]}
PROMPTS: dict = {"tag": {"ABA": "p", "ABB": "q"}, "echo": "B"}


class Config(Settings):
    draws: int
    n: int = 16
    vocabulary: int = 12
    zipf: float = 1.0
    tuning: int = 24
    longest: int = 2


PRESETS = {"smoke": Config(2, tuning=2, longest=1), "cpu": Config(400), "paper": Config(10_000)}


def run(key: Array, config: Config, report: Report) -> None:
    law = symbols.Substitution(config.vocabulary, config.zipf)

    def drawn(key: Array, count: int) -> list[dict]:
        return [symbols.sample(k, TASK, config.n, law) for k in jax.random.split(key, count)]

    sets = drawn(key, config.draws)
    tuning = drawn(jax.random.fold_in(key, 2**31 - 1), config.tuning)
    for name, prompt in (PROMPTS | _best_blind(tuning, config.longest)).items():
        found = symbols.abstract(TASK, STAR, TEST, RIDGE, prompt)
        numbers = {"gain": found.gain, "extra_cost": found.extra_cost}
        numbers |= {"score_before": found.before.score, "score_after": found.after.score}
        labels = {"prompt": name} | {field: round(value, 4) for field, value in numbers.items()}
        labels |= {"verdict_before": found.before.verdict, "verdict_after": found.after.verdict}
        report.add("star", labels)
        draws = [symbols.abstract(TASK, train, TEST, RIDGE, prompt) for train in sets]
        scores = {s: [getattr(d, s) for d in draws] for s in ("gain", "extra_cost", "helps")}
        for when in ("before", "after"):
            scores[f"right_{when}"] = [getattr(d, when).score > 0 for d in draws]
            scores[f"certified_{when}"] = [getattr(d, when).verdict == "right" for d in draws]
        report.add("sampled", {"prompt": name}, scores)


def _best_blind(sets: list[dict], longest: int) -> dict[str, dict]:
    """Of the prompts that repeat tokens by their places, the one that guarantees the most margin.

    Such a prompt is made from the string alone, so it cannot hold the class.
    """

    def prompt(places: tuple[int, ...]) -> dict:
        return {template: [template[place] for place in places] for template in TASK}

    def margin(places: tuple[int, ...]) -> float:
        found = (symbols.abstract(TASK, train, TEST, RIDGE, prompt(places)) for train in sets)
        return sum(one.after.guaranteed_margin for one in found)

    choices = (itertools.product(range(3), repeat=length) for length in range(1, longest + 1))
    best = max(itertools.chain(*choices), key=margin)
    return {"repeat " + " and ".join(str(place + 1) for place in best): prompt(best)}


def draw(tables: dict, figure: Figure) -> None:
    fields = ("gain", "extra_cost", "score_before", "score_after")
    for axes, found in panels(figure, tables["star"]):
        axes.bar([field.replace("_", " ") for field in fields], [found[field] for field in fields])
        axes.axhline(0, color="k", linewidth=0.5)
        axes.set_title("{prompt}: from {verdict_before} to {verdict_after}".format(**found))
