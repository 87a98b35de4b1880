"""`pretrain`: its arguments, and when a run logs, evaluates and saves."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from icljax._core import checks, hardware, spread
from icljax._core.limits import check_memory
from icljax._core.types import Context, PyTree
from icljax._evaluate import sizes
from icljax._evaluate.losses import Loss
from icljax.model import Network, Transformer, as_network, is_plain, module_of, rolling
from icljax.priors import Drawn, PriorLike
from icljax.train import _dispatch, _optimizer, _report, _signals
from icljax.train._batches import Feed, are_batches
from icljax.train._calibration import CALIBRATION_TASKS
from icljax.train._checkpoint._fingerprint import fingerprint, name_of
from icljax.train._checkpoint._folder import checkpoints
from icljax.train._checks import check
from icljax.train._curriculum import Curriculum
from icljax.train._driver import Callback, Driver, Run
from icljax.train._recipe import Recipe
from icljax.train._step import State, floats, unchecked_start
from icljax.train._trainable import Trainable, select

if TYPE_CHECKING:
    import optax


@spread.outside_any_mesh
def pretrain(
    key: PRNGKeyArray,
    model: PyTree,
    prior: PriorLike | Iterable,
    steps: int = 1000,
    batch_size: int = 32,
    context: Context = 64,
    queries: int = 16,
    *,
    optimizer: "optax.GradientTransformation | None" = None,
    loss: Loss | None = None,
    trainable: Trainable = None,
    build: Callable | None = None,
    curriculum: Curriculum | None = None,
    bfloat16: bool = False,
    precision: str | None = None,
    remat: bool = False,
    micro_batch: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    shard: bool = False,
    steps_per_dispatch: int = 10,
    checkpoint_dir: str | os.PathLike | None = None,
    checkpoint_every: int = 500,
    fresh_batches: bool = False,
    evaluate_every: int | None = None,
    evaluate_tasks: int = 256,
    log: str | os.PathLike | None = None,
    log_every: int = 10,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains on tasks that are drawn on the device inside the compiled step, or on your batches.

    Under `jax.vmap` it trains many seeds or learning rates at once. There it cannot save, log
    or raise: a run that meets a non-finite number keeps its last weights, and its losses say so.

    Args:
        key: Decides the tasks, whatever the devices.
        model: A `Transformer`; a Flax NNX, linen or Equinox module, or any pytree that is a
            function of a prompt; or with `build` or a loss of your own, any pytree of arrays.
        prior: A prior, or a function of (key, n, m). Or an iterable of batches, one for each step:
            a `Task` with the tasks on its first axis, (x, y, query, target), or a dict of those.
        steps: Of the optimiser.
        batch_size: Tasks in each step, over all devices.
        context: A length, or (shortest, longest) to draw each task's uniformly.
        queries: In each task.
        optimizer: Any optax optimiser. The default is `train.muon(steps)` for a model from
            `init`, `train.relative_adam(steps)` for a construction, and Adam otherwise. Its
            update is given the loss as `value`; a line search is not supported.
        loss: A function of (model, task), or a name. Against the noisy labels: "log_loss",
            "crps", "squared_error", "clamped_log_loss" or "brier". Against the noise-free values:
            "risk". Against the prior's exact posterior: "kl", "total_variation" or
            "posterior_mean". The default is "log_loss", or "squared_error" for a model that
            predicts only a mean.
        trainable: Names or glob patterns such as "step_size" (see `train.weight_names`), or a
            tree of booleans. The default is every weight.
        build: Makes the model from the pytree given as `model`, so that a constructor's own
            arguments train.
        curriculum: A `train.Curriculum`.
        bfloat16: Run a standard model's blocks, or a module's matrix products, in bfloat16. The
            weights and the optimiser keep their dtype.
        precision: Of a standard model's or a module's float32 products during training: "highest",
            "high" or "default". On a GPU, the last two are TF32. The default is the model's own.
        remat: Recompute each block in the backward pass, to save memory.
        micro_batch: How many tasks a device takes at once.
        devices: Those that share each batch. The default is all of them.
        shard: Split the weights, their gradients and the optimiser's state over the devices too.
            `init(devices=)` makes a model that is split from the start.
        steps_per_dispatch: Steps in each call to the device. Signals wait for its end.
        checkpoint_dir: A folder or a `gs://` URL to save in, in the background, and to resume from.
            SIGTERM and Ctrl-C save first.
        checkpoint_every: Steps between checkpoints. The last step is always saved.
        fresh_batches: Say that your batches never repeat, as from a stream or a loader that
            shuffles with no seed. The run then resumes on whatever comes next. Otherwise it reads
            past the batches that it has taken, and is refused if they have changed.
        evaluate_every: Steps between evaluations, always on the same held-out tasks. For a `Pool`
            or `FixedPrompts`, they come from the prior behind it.
        evaluate_tasks: How many of those.
        log: A file or a `gs://` URL to which each record is appended as a line of JSON.
        log_every: Steps between records.
        callback: Called with each record and the model at that step.
        progress: Show a progress bar. The default is to show it on a terminal.

    Raises:
        train.NonFiniteLoss: Names the step and the last checkpoint.
        ValueError: If the checkpoint belongs to a run with different mathematics, if every
            checkpoint is damaged, or if the run is too large to finish.

    >>> prior, model = icl.priors.Linear(dim=3), icl.construct.least_squares(dim=3, depth=2)
    >>> run = icl.pretrain(jax.random.key(0), model, prior, steps=200, trainable="step_size")
    >>> print(run.losses[-20:].mean() < run.losses[:20].mean())
    True
    """
    checks.key(key)
    steps = sizes.count("steps", steps, 0)
    periods = {"log_every": log_every, "checkpoint_every": checkpoint_every}
    periods |= {} if evaluate_every is None else {"evaluate_every": evaluate_every}
    for name, value in periods.items():
        checks.integer(name, value)
    most = min(sizes.count("steps_per_dispatch", steps_per_dispatch), max(steps, 10))
    sizes.count("evaluate_tasks", evaluate_tasks, 2)
    if devices is None and spread.in_a_mesh():  # under jit or vmap, so that mesh spreads the work
        devices = jax.local_devices()[:1]
    feed = None
    if are_batches(prior):
        unused = {
            "batch_size": batch_size != 32,
            "context": context != 64,
            "queries": queries != 16,
        }
        _refuse(unused | {"curriculum": curriculum}, "is up to the batches, so leave it out.")
        _refuse({"evaluate_every": evaluate_every}, "needs a prior. Score yours in a callback.")
        feed = Feed(prior, spread.as_devices(devices), not callable(loss), fresh_batches)  # type: ignore[arg-type]
        prior, batch_size, most = feed.first, feed.first.size, 1
    else:
        _refuse({"fresh_batches": fresh_batches}, "is for an iterable of batches, not a prior.")
    recipe = Recipe(
        prior,  # type: ignore[arg-type]
        _optimizer.default(model, steps) if optimizer is None else optimizer,
        batch_size=batch_size,
        context=context,
        queries=queries,
        loss=loss,
        build=build,
        curriculum=curriculum,
        micro_batch=micro_batch,
        remat=remat,
        bfloat16=bfloat16,
        devices=devices,
        shard=shard,
        precision=precision,
    )
    start_key, train_key = jax.random.split(key)
    model, recipe = _taken_apart(start_key, model, recipe)
    begin = functools.partial(unchecked_start, start_key, recipe=recipe, trainable=trainable)
    runs = _runs(model, recipe, trainable)
    if shard and not hardware.any_traced(key, model, recipe):
        model = jax.tree.map(lambda a: a if hasattr(a, "shape") else jnp.asarray(a), model)
        model = spread.send(model, spread.layout(model, recipe.devices, shard))
        _warn_if_whole(model, len(recipe.devices))

    def first_state() -> State:
        return begin(rolling.roll(model, runs))

    like, task, constants = _shapes(train_key, first_state, recipe)

    if hardware.any_traced(key, model, recipe, constants):
        host: dict[str, object] = {"checkpoint_dir": checkpoint_dir, "log": log}
        host |= {"evaluate_every": evaluate_every}
        host |= {"callback": callback, "shard": shard, "An iterable of batches": feed}
        _refuse(host, "needs the host, so it cannot be used under vmap or jit.")
        check(model, recipe, trainable)
        state, infos = _dispatch.scanned_steps(train_key, first_state(), recipe, steps)
        losses = jnp.where(infos.ok, infos.loss, jnp.nan)
        params = rolling.unroll(state.params, runs)
        return Run(module_of(recipe._model(params)), params, losses)

    _check_calibration(model, task, recipe)
    with contextlib.ExitStack() as stack:
        should_stop: Callable[[], bool] = bool
        if distributed := jax.distributed.is_initialized():  # the processes must stop together
            should_stop = stack.enter_context(_signals.deferred())
        with _report.compiling(progress):
            driver = Driver(train_key, like, recipe, most, feed, runs)
            check(model, recipe, trainable)  # only now is it known that the tasks fit in memory
            driver.begin(begin, model)
        run_name = None
        if checkpoint_dir is not None:
            state = driver.unrolled()
            if feed:  # a fresh model's scales come from the first batch, which may differ next time
                given = jax.tree.map(jnp.asarray, model)
                state = state.replace(params=given, trainable=select(given, trainable))
            scheduled = steps if optimizer is None else None
            config = fingerprint(key, state, recipe, scheduled, runs, fresh_batches)
            del state
            run_name = name_of(checkpoint_dir, config)
            should_stop = should_stop if distributed else stack.enter_context(_signals.deferred())
            driver.resume(stack.enter_context(checkpoints(checkpoint_dir, config)), steps)
        write = stack.enter_context(_report.json_lines(log, run_name, driver.done))
        show = stack.enter_context(_report.progress_bar(progress, driver.done, steps))
        while driver.done < steps and not should_stop():
            before, left = driver.done, steps - driver.done
            count = min(left, steps_per_dispatch, *(p - before % p for p in periods.values()))
            driver.advance(count, left)
            if driver.done == before:
                text = f"The batches ran out after {before:,} of {steps:,} steps."
                warnings.warn(text, RuntimeWarning, stacklevel=3)
                break
            due = {
                name for name, p in periods.items() if driver.done % p == 0 or driver.done == steps
            }
            show(driver.done, driver.losses[-1])
            record = driver.record(log_every) if due & {"log_every", "evaluate_every"} else None
            if record and "evaluate_every" in due:
                driver.evaluate(key, evaluate_tasks, record)
            if record:
                write(record)
            if "checkpoint_every" in due:
                driver.save()
            if record and callback is not None:
                driver.call(callback, record)
        driver.save()
        run = driver.result()
        driver.end()
        should_stop()  # a signal in the last step reaches every process too
        return run


def _refuse(arguments: Mapping[str, object], reason: str) -> None:
    for name, given in arguments.items():
        if given:
            raise ValueError(f"{name} {reason}")


def _taken_apart(key: PRNGKeyArray, model: PyTree, recipe: Recipe) -> tuple[PyTree, Recipe]:
    """A module's weights, and a recipe that builds it. A tree of numbers may go to a loss whole."""

    def example() -> tuple:
        task = recipe.task(key)
        return key, getattr(task, "prompt", task)

    if recipe.build or (callable(recipe.loss) and is_plain(model)):
        return model, recipe
    if isinstance(network := as_network(model, example), Network):
        return network.weights, recipe.replace(build=lambda w: network.replace(weights=w))
    if callable(model) and jax.tree_util.all_leaves([model]):
        raise ValueError(
            "The model is a plain function, so it has no weights to train. Give it some, as in "
            "jax.tree_util.Partial(function, weights)."
        )
    return model, recipe


def _warn_if_whole(model: PyTree, devices: int) -> None:
    large = [leaf for leaf in jax.tree.leaves(model) if leaf.size >= spread.LEAST_TO_SHARD]
    whole = [leaf for leaf in large if spread.split_axis(leaf, devices) not in (-1, -2)]
    if devices > 1 and 2 * sizes.nbytes(whole) > sizes.nbytes(large):
        text = (
            f"{devices} devices cannot split weights of shape {whole[0].shape}, so each will hold "
            f"them whole. Make the width a multiple of {devices}."
        )
        warnings.warn(text, RuntimeWarning, stacklevel=4)


def _runs(model: PyTree, recipe: Recipe, trainable: Trainable) -> tuple[rolling.Run, ...]:
    """The layers that train as stacks. A user's loss, optimiser or names might tell them apart."""
    alike = recipe._is_direct(model) and trainable is None
    return rolling.runs(model) if alike and _optimizer.is_layerwise(recipe.optimizer) else ()


def _shapes(key: PRNGKeyArray, first_state: Callable, recipe: Recipe) -> tuple[State, Drawn, list]:
    """The shapes of the state and of a task, and what a step closes over. Nothing is computed."""

    def closures() -> tuple:
        state = first_state()
        weights = floats(state.params)
        updates = recipe._update(weights, state.optimizer, weights, jnp.float32(1))
        task = recipe.task(key, state.step)
        return state, task, recipe._objective(state.params, task, key), updates

    program, (like, task, *_) = jax.make_jaxpr(closures, return_shape=True)()
    return like, task, program.consts


def _check_calibration(model: PyTree, task: Drawn, recipe: Recipe) -> None:
    """A fresh model's scales are measured on many tasks at once, which are then copied."""
    flag = model.embedding.calibrated if isinstance(model, Transformer) else None
    if flag is not None and not flag > 0:
        shapes = f"context={recipe.context[1]} and queries={recipe.queries}"
        needed = 2 * CALIBRATION_TASKS * sizes.nbytes(task)
        check_memory(f"Measuring the prior's scales with {shapes}", needed, "Lower one of them.")
