"""A trained token model's error on fresh symbols, with and without identity multipliers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import symbols
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Settings, distinct, where
from icljax.symbols import Strings, generator, literals
from icljax.symbols import draw as draw_strings

TASKS = {
    "equality": symbols.equality(),
    "copy": symbols.copying(),
    "majority of 3": symbols.majority(3),
    "majority of 5": symbols.majority(5),
}
VARIANTS: dict[str, dict] = {
    "none": {"key_query": False, "value_output": False},
    "key-query": {"key_query": True, "value_output": False},
    "value-output": {"key_query": False, "value_output": True},
    "both": {"key_query": True, "value_output": True},
}
FRESH_SYMBOLS, FRESH_STRINGS, TARGET = 64, 512, 0.05
SHARED = 1024  # sizes up to this are padded to it, and so compile once


class Config(Settings):
    """The alphabet has n symbols. Each run keeps the rate that is best on a third alphabet."""

    seeds: int
    steps: int
    sizes: tuple[int, ...] = (8, 16, 32, 64, 128, 256, 512, 1024)
    batch: int = 64
    width: int = 64
    rates: tuple[float, ...] = (0.02, 0.1)
    tasks: tuple[str, ...] = ("equality", "copy")
    variants: tuple[str, ...] = tuple(VARIANTS)


PRESETS = {
    "smoke": Config(2, 60, (64,), 16, 32, (0.05,), ("copy",), ("both",)),
    "cpu": Config(3, 400),
    "paper": Config(10, 20_000, batch=1024, width=128, rates=(1e-3, 3e-3, 0.01, 0.03, 0.1)),
}


def run(key: Array, config: Config, report: Report) -> None:
    data_keys, model_keys = jax.random.split(key, (config.seeds, 2)).T
    for task in config.tasks:
        data = {n: [_data(k, TASKS[task], n) for k in data_keys] for n in config.sizes}
        means = {}
        for variant in config.variants:
            labels, curve = {"task": task, "multipliers": variant}, {}
            for n in config.sizes:
                seeds = zip(model_keys, data[n], strict=True)
                found = [_best_run(k, sets, task, variant, config) for k, sets in seeds]
                seen, _, curve[n] = np.transpose(found)
                report.add("error", labels | {"n": n}, {"error": curve[n], "training": seen})
            solved = [n for n in curve if all(curve[m].mean() <= TARGET for m in curve if m >= n)]
            report.add("needed", labels | {"n": min(solved, default=None)})
            if falling := _falling(curve, 1.0 if task == "copy" else 0.5):
                ends = {"from": falling[0], "to": falling[-1]}
                report.add_slope("slope", labels | ends, {n: curve[n] for n in falling})
            means[variant] = np.mean(list(curve.values()), axis=0)
        if (both := means.pop("both", None)) is not None:
            report.add("both", {"task": task}, {name: mean - both for name, mean in means.items()})


def _falling(curve: dict, chance: float) -> list[int]:
    """The sizes from the last that is near chance, to the last before no seed errs."""
    start = max((n for n in curve if curve[n].mean() > 0.8 * chance), default=0)
    return list(itertools.takewhile(lambda n: curve[n].any(), (n for n in curve if n >= start)))


def _data(key: Array, task: dict, n: int) -> tuple[Strings, ...]:
    """Training, validation and test strings. The first repeat until there are at least `SHARED`."""
    most = max(n, SHARED)
    fresh = [range(most + i * FRESH_SYMBOLS, most + (i + 1) * FRESH_SYMBOLS) for i in range(2)]
    vocabulary = [*range(fresh[1].stop), *literals(*task)]
    found = []
    for i, (alphabet, size) in enumerate([(range(n), n), *((a, FRESH_STRINGS) for a in fresh)]):
        rng = generator(jax.random.fold_in(key, i))
        counts = dict(zip(task, _balanced(rng, task, size), strict=True))
        strings = draw_strings(rng, task, counts, symbols.Substitution(alphabet))
        found.append(symbols.tokenize(task, strings, vocabulary))
    return jax.tree.map(lambda a: a[np.arange(most) % n], found[0]), *found[1:]


def _balanced(rng: np.random.Generator, task: dict, size: int) -> np.ndarray:
    """Equally many strings for each label, over its templates at random."""
    labels = np.array(list(task.values()))
    groups = [labels == label for label in np.unique(labels)]
    return np.sum([rng.multinomial(size // len(groups), g / g.sum()) for g in groups], axis=0)


def _best_run(key: Array, sets: tuple, task: str, variant: str, config: Config) -> Array:
    """The errors on the three sets, at the learning rate that is best on the second."""
    runs = (_run(key, sets, rate, task, variant, config) for rate in config.rates)
    return min(runs, key=lambda errors: float(errors[1]))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _run(key: Array, sets: tuple, rate: float, task: str, variant: str, config: Config) -> Array:
    most, length = sets[0].tokens.shape
    vocabulary = most + 2 * FRESH_SYMBOLS + len(literals(*TASKS[task]))
    options: dict = VARIANTS[variant] | {"copy": task == "copy"}
    model = icl.pretrain(
        key,
        symbols.init(key, vocabulary, length, config.width, **options),
        sets[0],
        steps=config.steps,
        batch_size=1,
        context=config.batch,
        optimizer=optax.adam(icl.train.schedule(config.steps, rate), b2=0.99),
        loss=symbols.TokenModel.loss,
        devices=jax.devices()[:1],
    ).model
    return jnp.stack([model.errors(strings).mean() for strings in sets])


def draw(tables: dict, figure: Figure) -> None:
    for axes, task in panels(figure, distinct(tables["error"], "task")):
        rows = where(tables["error"], task=task)
        sizes = np.array(sorted(distinct(rows, "n")))
        axes.plot(sizes, sizes[0] / sizes / 2, "k:", label="1/n")
        plot(axes, rows, "n", "error", "multipliers")
        axes.set_yscale("symlog", linthresh=0.01)
        axes.set(title=task, ylim=(0, 1.1))
