"""How a transformer learns to predict Markov chains, and how near it comes to the construction."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax.experiments._figures import plot
from icljax.experiments._report import Budget, Report, distinct, rounded, where
from icljax.experiments._sequences._induction import compare
from icljax.experiments._tasks import each, sample, some
from icljax.model import predict_along
from icljax.prompt import along

_ORDERS = (0, 1, 2)


class Config(Budget):
    """After Edelman et al. (arXiv 2402.11004). `steps` and `learning_rate` are for Adam.

    The same start also takes `muon_steps` steps of the default optimiser. The models are scored
    after `every` steps, and Adam's is looked into at each of `stages`.
    """

    tasks: int
    muon_steps: int
    stages: tuple[int, ...]
    every: int = 50
    context: int = 100
    learning_rate: float = 5e-4
    width: int = 16


PRESETS = {
    "smoke": Config(300, 16, 128, 0, (300,), 100, 16, 1e-2),
    "cpu": Config(4000, 64, 2048, 2000, (200, 2000, 4000)),
    "paper": Config(2000, 64, 16_384, 2000, (200, 2000), 20),
}


def run(key: Array, config: Config, report: Report) -> None:
    model_key, train_key, probe_key, order_key, test_key = jax.random.split(key, 5)
    prior, n = icl.priors.Markov(), config.context
    tasks = sample(prior, jax.random.split(test_key, config.tasks), n)
    truth = icl.Categorical(jnp.log(each(lambda task: along(task).truth, tasks)))
    counters = {"unigrams": _counted(0, tasks), "bigrams": _counted(1, tasks)}
    constructed = icl.construct.markov(orders=1, max_context=n)
    options: dict = {"positions": "relative", "hidden": 0, "norm": False, "max_context": n}
    start = icl.init(model_key, 0, config.width, depth=2, heads=1, symbols=2, **options)

    def train(name: str, budget: Budget, optimizer: object) -> dict[int, icl.Transformer]:
        """Scores the model as it trains, and returns it at each of those steps."""
        saved = {0: start}

        def keep(record: dict, model: icl.Transformer) -> None:
            saved[record["step"]] = jax.device_get(model)

        more: dict = {"optimizer": optimizer, "log_every": config.every, "callback": keep}
        _, seconds = report.train(train_key, start, prior, budget, context=n, **more)
        report.add("runs", {"optimizer": name, "steps": budget.steps, "seconds": seconds})
        for step, model in saved.items():
            out = _predicted(model, tasks)
            exact = {"kl": truth} | {f"from_{kind}": each for kind, each in counters.items()}
            scores = {score: other.kl(out)[:, -1] for score, other in exact.items()}
            report.add("training", {"optimizer": name, "step": step}, scores)
        return saved

    adam = train("Adam", config, optax.adam(config.learning_rate))
    models = {f"Adam, step {step}": adam[step] for step in config.stages}
    if steps := config.muon_steps:
        muon = train("Muon", Budget(steps, config.batch_size), None)
        models[f"Muon, step {steps}"] = muon[steps]
    models["constructed"] = constructed

    found = counters | {name: _predicted(model, tasks) for name, model in models.items()}
    for name, out in found.items():
        kl = truth.kl(out)
        for position in (*(2**k for k in range((n - 1).bit_length())), n):
            report.add("positions", {"method": name, "position": position}, {"kl": kl[:, position]})
    prompts = some(tasks.prompt, slice(config.tasks // 4))
    for name, model in ({"untrained": start} | models).items():
        report.add("circuit", {"model": name}, compare(probe_key, model, constructed, prompts))
    _choose_the_order(order_key, config, report)


@jax.jit
def _predicted(model: icl.Transformer, tasks: icl.Task) -> icl.Categorical:
    """At every position of every task."""
    return icl.Categorical(each(functools.partial(predict_along, model), tasks).logits)


@functools.partial(jax.jit, static_argnums=0)
def _counted(orders: int | tuple[int, ...], tasks: icl.Task) -> icl.Categorical:
    """The same for the Bayes predictor."""
    return each(functools.partial(predict_along, icl.priors.Markov(2, orders).posterior), tasks)


def _choose_the_order(key: Array, config: Config, report: Report) -> None:
    """The construction for several orders, on chains of each."""
    model = icl.construct.markov(orders=_ORDERS, max_context=config.context)
    weigh = jax.jit(functools.partial(each, lambda p: icl.trace(model, p)["weights"][-1, 0, -1]))
    for place, order in enumerate(_ORDERS):
        keys = jax.random.split(jax.random.fold_in(key, order), config.tasks)
        tasks = sample(icl.priors.Markov(2, order), keys, config.context)
        out, truth = _predicted(model, tasks), icl.Categorical(jnp.log(tasks.truth))
        error = jnp.abs(out.probabilities - _counted(_ORDERS, tasks).probabilities).max()
        scores = {"weight": weigh(tasks.prompt)[:, place]}
        for name, logits in (("kl", out.logits), ("told_kl", _counted(order, tasks).logits)):
            scores[name] = truth.kl(icl.Categorical(logits[:, -1:]))[:, 0]
        report.add("orders", {"order": order, "error": rounded(error, 2)}, scores)


def draw(tables: dict, figure: Figure) -> None:
    (curves, gaps, positions), rows = figure.subplots(1, 3), tables["training"]
    later = [row for row in rows if row["step"]]
    plot(curves, later, "step", "kl", "optimizer", marker="")
    for name, style in (("unigrams", "--"), ("bigrams", ":")):
        level = where(tables["positions"], method=name)[-1]["kl"]["mean"]
        curves.axhline(level, color="gray", linestyle=style, label=name)
        plot(gaps, where(later, optimizer="Adam"), "step", f"from_{name}", label=name, marker="")
    ticks = [step for step in distinct(later, "step") if str(step).rstrip("0") in ("1", "2", "5")]
    for axes in (curves, gaps):
        axes.set_xticks(ticks, map(str, ticks))
        axes.legend(fontsize=7)
    plot(positions, tables["positions"], "position", "kl", "method")
    curves.set(ylabel="KL from the true row")
    gaps.set(ylabel="KL from each predictor to Adam's model")
    positions.set(xlabel="symbols in the context", ylabel="KL from the true row")
