"""An experiment's settings, and the report that it fills with tables, models and figures."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, dataclass_transform

import jax
import numpy as np

import icljax as icl
from icljax._core.types import Json, Numbers
from icljax.analysis import Estimate
from icljax.priors import PriorLike

# A row holds labels, and estimates of the form {"mean": ..., "stderr": ...}.
Row = dict[str, Json]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class Settings:
    """Makes each subclass a frozen dataclass, which result.json records as its `config`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


class Budget(Settings):
    """How long each model trains, and whether its training can be resumed."""

    steps: int
    batch_size: int
    checkpoints: bool = dataclasses.field(default=False, kw_only=True)


class Report:
    """Collects an experiment's tables, and keeps its files in `folder`."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.tables: dict[str, list[Row]] = collections.defaultdict(list)

    def add(self, table: str, labels: Row, scores: Mapping | None = None) -> None:
        """Adds a row, and prints it. Each score is an `Estimate`, or one number for each task."""
        estimates = {
            name: Estimate(np.asarray(getattr(score, "values", score), float))
            for name, score in (scores or {}).items()
        }
        print(", ".join(f"{k} {value}" for k, value in (labels | estimates).items()), flush=True)
        summaries = {
            name: {"mean": rounded(e.mean, 6), "stderr": rounded(e.stderr, 3)}
            for name, e in estimates.items()
        }
        self.tables[table].append(labels | summaries)

    def add_slope(self, table: str, labels: Row, curve: Mapping[int, Estimate | Numbers]) -> None:
        """Adds the slope of the risk against the size on log axes, if there are two sizes."""
        if len(curve) > 1:
            slope, stderr, _ = icl.analysis.fit_rate(list(curve), curve.values())
            estimate = {"mean": round(slope, 4), "stderr": round(stderr, 4)}
            self.add(table, labels | {"slope": estimate})

    def train(
        self,
        key: jax.Array,
        model: icl.Transformer,
        prior: PriorLike,
        budget: Budget,
        folder: str = "checkpoints",
        **options: Any,  # noqa: ANN401 (any keywords of `pretrain`)
    ) -> tuple[icl.Transformer, int]:
        """Returns the pretrained model, and the seconds that it took."""
        start = time.monotonic()
        options["checkpoint_dir"] = self.folder / folder if budget.checkpoints else None
        run = icl.pretrain(key, model, prior, budget.steps, budget.batch_size, **options)
        return run.model, round(time.monotonic() - start)

    def save(self, name: str, model: icl.Transformer) -> None:
        icl.save(self.folder / f"{name}.safetensors", model)


def size(model: icl.Transformer, seconds: int) -> Row:
    """The labels that say how large a trained model is, and how long it trained."""
    return {"parameters": model._parameters(), "seconds": seconds}


def rounded(value: Numbers, digits: int) -> float:
    """The value to so many significant digits."""
    return float(f"{value:.{digits}g}")


def where(rows: Iterable[Row], **labels: Json) -> list[Row]:
    """The rows that have these labels."""
    return [row for row in rows if all(row[name] == value for name, value in labels.items())]


def distinct(rows: Iterable[Row], label: str) -> list:
    """The values of a label, in the order of their first rows."""
    return list(dict.fromkeys(row[label] for row in rows))
