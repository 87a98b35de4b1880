"""An abstraction prompt that helps, and one that hurts."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from jaxtyping import PRNGKeyArray

from icljax import symbols
from icljax.experiments._rows import row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TASK, TEST, RIDGE = symbols.equality(), ("ABA", "xyx"), 0.1
STAR = {"ABA": ["aba", "cbc", "dbd", "ibi"], "ABB": ["egg", "ehh", "ejj", "ekk"]}
PROMPTS = {"tag": {"ABA": "p", "ABB": "q"}, "echo": "B"}


@dataclasses.dataclass(frozen=True)
class Config:
    draws: int
    n: int = 16
    vocabulary: int = 12
    zipf: float = 1.0


PRESETS = {"smoke": Config(2), "cpu": Config(400), "paper": Config(10_000)}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    law = symbols.Substitution(config.vocabulary, config.zipf)
    sets = [symbols.sample(k, TASK, config.n, law) for k in jax.random.split(key, config.draws)]
    star, sampled = [], []
    for name, prompt in PROMPTS.items():
        found = symbols.abstract(TASK, STAR, TEST, RIDGE, prompt)
        numbers = {"gain": found.gain, "extra_cost": found.extra_cost}
        numbers |= {"score_before": found.before.score, "score_after": found.after.score}
        verdicts = {"verdict_before": found.before.verdict, "verdict_after": found.after.verdict}
        star.append(row({"prompt": name} | {n: round(v, 4) for n, v in numbers.items()} | verdicts))
        draws = [symbols.abstract(TASK, train, TEST, RIDGE, prompt) for train in sets]
        scores = {s: [getattr(d, s) for d in draws] for s in ("gain", "extra_cost", "helps")}
        scores |= {
            f"right_{s}": [getattr(d, s).score > 0 for d in draws] for s in ("before", "after")
        }
        sampled.append(row({"prompt": name}, scores))
    return {"star": star, "sampled": sampled}


def draw(tables: dict, figure: "Figure") -> None:
    fields = ("gain", "extra_cost", "score_before", "score_after")
    for axes, found in zip(figure.subplots(1, 2, sharey=True), tables["star"], strict=True):
        axes.bar([field.replace("_", " ") for field in fields], [found[field] for field in fields])
        axes.axhline(0, color="k", linewidth=0.5)
        axes.set_title("{prompt}: from {verdict_before} to {verdict_after}".format(**found))
