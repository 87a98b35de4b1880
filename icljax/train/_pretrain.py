"""`pretrain`: its arguments, and when a run logs, evaluates and saves."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jaxtyping import PRNGKeyArray

from icljax._core import checks, compiling, cores, hardware, keys, spread
from icljax._core.types import Context, PyTree
from icljax._evaluate import sizes
from icljax._evaluate.losses import Loss
from icljax.model import Network, as_network, is_plain, rolling
from icljax.priors import Drawn, PriorLike
from icljax.train import _mapped, _optimizer, _report, _signals
from icljax.train._batches import Feed, Stream, are_batches
from icljax.train._calibration import check_room_to_calibrate, may_be_fresh
from icljax.train._checkpoint._fingerprint import fingerprint
from icljax.train._checkpoint._folder import checkpoints
from icljax.train._curriculum import Curriculum
from icljax.train._driver import Callback, Driver, Run, held_out
from icljax.train._recipe import Hardware, Recipe
from icljax.train._stacks import on_stacks
from icljax.train._step import State, floats, unchecked_start
from icljax.train._trainable import Trainable, select

if TYPE_CHECKING:
    import optax


@spread.outside_any_mesh
def pretrain(
    key: PRNGKeyArray,
    model: PyTree,
    prior: PriorLike | Iterable | Stream,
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
    steps_per_dispatch: int = 10,
    checkpoint_dir: str | os.PathLike | None = None,
    checkpoint_every: int = 500,
    evaluate_every: int | None = None,
    evaluate_tasks: int = 256,
    log: str | os.PathLike | None = None,
    log_every: int = 10,
    callback: Callback | None = None,
    progress: bool | None = None,
    **options: Unpack[Hardware],
) -> Run:
    """Trains on tasks that are drawn on the device inside the compiled step, or on your batches.

    Under `jax.vmap` it trains many seeds or learning rates at once. Each run then makes its
    own records, in which "index" is its place in the map. There it cannot save or raise: a run that
    meets a non-finite number keeps its last weights, and its losses say so.

    Args:
        key: Decides the tasks, which are the same on any devices.
        model: A `Transformer`; a Flax NNX, linen or Equinox module, or any pytree that is a
            function of a prompt; or with `build` or a loss of your own, any pytree of arrays.
        prior: A prior, or a function of (key, n, m). Or an iterable of batches, one for each step:
            a `Task` with the tasks on its first axis, (x, y, query, target), or a dict of those.
            Wrap batches that never repeat in a `train.Stream`, so that the run can resume.
        steps: How many steps the optimiser takes.
        batch_size: Tasks in each step, over all devices.
        context: A length, or (shortest, longest) to draw each task's uniformly.
        queries: How many queries each task has.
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
        steps_per_dispatch: Steps in each call to the device. Ctrl-C waits for the call to end.
        checkpoint_dir: A folder or a `gs://` URL to save in, in the background, and to resume from.
            SIGTERM and Ctrl-C save first.
        checkpoint_every: Steps between checkpoints. The last step is always saved.
        evaluate_every: Steps between evaluations, always on the same held-out tasks. For a `Pool`
            or `FixedPrompts`, they come from the prior behind it.
        evaluate_tasks: How many held-out tasks there are.
        log: A file or a `gs://` URL to which each record is appended as a line of JSON.
        log_every: Steps between records.
        callback: Called with each record and the model at that step.
        progress: Show a progress bar. The default is to show it on a terminal.
        **options: How a step runs on the hardware: `devices`, `shard`, `micro_batch`, `remat`,
            `bfloat16` and `precision`. They are described in `train.Recipe`.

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
    periods = [
        checks.integer("log_every", log_every),
        checks.integer("checkpoint_every", checkpoint_every),
    ]
    if evaluate_every is not None:
        periods.append(checks.integer("evaluate_every", evaluate_every))
    most = min(sizes.count("steps_per_dispatch", steps_per_dispatch), max(steps, 10))
    sizes.count("evaluate_tasks", evaluate_tasks, 2)
    if options.get("devices") is None and spread.in_a_mesh():
        options["devices"] = jax.local_devices()[:1]  # the caller's mesh spreads the work
    feed = None
    if are_batches(prior):
        given = {"batch_size": batch_size != 32, "context": context != 64, "queries": queries != 16}
        _refuse(given | {"curriculum": curriculum}, "is up to the batches, so leave it out.")
        _refuse({"evaluate_every": evaluate_every}, "needs a prior. Score yours in a callback.")
        feed = Feed(prior, spread.as_devices(options.get("devices")), not callable(loss))
        prior, batch_size, most = feed.first, feed.first.size, 1
    recipe = Recipe(
        prior,  # type: ignore[arg-type]
        _optimizer.default(model, steps) if optimizer is None else optimizer,
        batch_size=batch_size,
        context=context,
        queries=queries,
        loss=loss,
        build=build,
        curriculum=curriculum,
        **options,
    )
    start_key, train_key = keys.split(key, 2)
    model, recipe = _taken_apart(start_key, model, recipe)
    if curriculum is not None:
        curriculum._check(steps)
    runs, fresh = _runs(model, recipe, trainable), may_be_fresh(model)
    if runs and not _optimizer.is_layerwise(recipe.optimizer):
        recipe = recipe.replace(optimizer=on_stacks(recipe.optimizer, runs))
    if recipe.shard and not hardware.any_traced(key, model, recipe):
        model = _sharded(model, recipe)

    def start(key: PRNGKeyArray, model: PyTree) -> State:
        return unchecked_start(key, rolling.roll(model, runs), recipe, trainable, fresh)

    select(model, trainable)  # refuses what is not a tree of numbers, before jit would
    like, task, program = _shapes(train_key, lambda: jax.jit(start)(start_key, model), recipe)

    if hardware.any_traced(key, model, recipe, program.consts):
        whole = {"checkpoint_dir": checkpoint_dir, "shard": recipe.shard}
        _refuse(whole | {"An iterable of batches": feed}, "cannot be used under vmap or jit.")
        if _mapped.is_compiling():
            watching = {"log": log, "evaluate_every": evaluate_every, "callback": callback}
            _refuse(watching, "works under vmap, but not under jit. pretrain compiles itself.")
        if cores.may_deadlock(program.jaxpr, recipe.devices, mapped=True):
            recipe = recipe.replace(devices=jax.local_devices()[:1])
        recipe._check(model, select(model, trainable))
        state = start(start_key, model)
        with _report.json_lines(log, None, 0) as write:

            def report(record: dict, model: PyTree) -> None:
                write(record)
                if callback is not None:
                    callback(record, model)

            scores = held_out(key, recipe, evaluate_tasks)
            watch = log_every, evaluate_every, scores, report if log or callback else None
            return _mapped.mapped_run(train_key, state, recipe, runs, steps, *watch)

    check_room_to_calibrate(model, task, recipe)
    with contextlib.ExitStack() as stack:
        # Several processes must stop together even while they compile, or if they save nothing.
        distributed = jax.distributed.is_initialized()
        should_stop = stack.enter_context(_signals.deferred()) if distributed else lambda: False
        show = stack.enter_context(_report.progress_bar(progress, steps))
        first_state = _starting(start, start_key, model, like, recipe)
        # A core holds the state and the recipe, and a gradient, its sum and its transposes.
        copied = sizes.nbytes((like, recipe)) + 3 * sizes.nbytes(like.params)
        is_free = options.get("devices") is None and not recipe.shard and hardware.is_outermost()
        driver = cores.or_else(
            lambda on: Driver(train_key, like, recipe.replace(devices=on), most, feed, runs),
            cores.for_tasks(recipe.batch_size, copied) if is_free else (),
            recipe.devices,
            recipe.shard,
        )
        recipe = recipe.replace(devices=recipe.devices[: len(driver.devices)])  # it may use one
        scores = held_out(key, recipe.replace(devices=driver.devices), evaluate_tasks)
        recipe._check(model, select(model, trainable))  # now the tasks are known to fit in memory
        driver.begin(first_state())
        name = None
        if checkpoint_dir is not None:
            state = driver.unrolled()
            if feed:  # a fresh model's scales come from the first batch, which may differ next time
                params = jax.tree.map(jnp.asarray, model)
                state = state.replace(params=params, trainable=select(params, trainable))
            scheduled = steps if optimizer is None else None
            identity = fingerprint(key, state, recipe, scheduled, runs, bool(feed and feed.fresh))
            del state
            should_stop = should_stop if distributed else stack.enter_context(_signals.deferred())
            folder = stack.enter_context(checkpoints(checkpoint_dir, identity))
            driver.resume(folder, steps)
            name = folder.name
        write = stack.enter_context(_report.json_lines(log, name, driver.done))

        def due(period: int | None) -> bool:
            return period is not None and (driver.done % period == 0 or driver.done == steps)

        while driver.done < steps and not should_stop():
            before, left = driver.done, steps - driver.done
            driver.advance(min(left, steps_per_dispatch, *(p - before % p for p in periods)), left)
            if driver.done == before:
                text = f"The batches ran out after {before:,} of {steps:,} steps."
                warnings.warn(text, RuntimeWarning, stacklevel=3)
                break
            show(driver.done, driver.history.losses[-1])
            record = driver.record(log_every)
            if due(evaluate_every):
                driver.evaluate(scores, record)
            if logged := due(log_every) or due(evaluate_every):
                write(record)
            if due(checkpoint_every):
                driver.save()
            if logged and callback is not None:
                driver.call(callback, record)
        driver.save()
        run = driver.result()
        driver.end()
        should_stop()  # so that a signal in the last step reaches every process too
        return run


def _refuse(arguments: Mapping[str, object], reason: str) -> None:
    for name, given in arguments.items():
        if given:
            raise ValueError(f"{name} {reason}")


def _taken_apart(key: PRNGKeyArray, model: PyTree, recipe: Recipe) -> tuple[PyTree, Recipe]:
    """Splits a Flax or Equinox module into its weights, and a recipe whose `build` restores it.

    Any other model comes back unchanged. So does a module that holds only numbers if the loss is
    the user's, which is then given the module itself.
    """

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


def _sharded(model: PyTree, recipe: Recipe) -> PyTree:
    """Splits the weights over the devices, and warns if most of them cannot be split."""
    model = jax.tree.map(lambda a: a if hasattr(a, "shape") else jnp.asarray(a), model)
    devices = len(recipe.devices)
    large = [leaf for leaf in jax.tree.leaves(model) if leaf.size >= spread.LEAST_TO_SHARD]
    whole = [leaf for leaf in large if spread.split_axis(leaf, devices) not in (-1, -2)]
    if devices > 1 and 2 * sizes.nbytes(whole) > sizes.nbytes(large):
        text = (
            f"{devices} devices cannot split weights of shape {whole[0].shape}, so each will hold "
            f"them whole. Make the width a multiple of {devices}."
        )
        warnings.warn(text, RuntimeWarning, stacklevel=4)
    return spread.send(model, spread.layout(model, recipe.devices, True))


def _runs(model: PyTree, recipe: Recipe, trainable: Trainable) -> tuple[rolling.Repeat, ...]:
    """The runs of like layers to roll into loops.

    There are none if the user's loss or `trainable` might treat those layers unequally.
    """
    return rolling.runs(model) if recipe._is_direct(model) and trainable is None else ()


def _starting(
    start: Callable, key: PRNGKeyArray, model: PyTree, like: State, recipe: Recipe
) -> Callable[[], State]:
    """Compiles `start` while the step is being traced. The result runs it."""
    # Split from the start, so that no device ever holds the optimiser's whole state.
    layout = {"out_shardings": spread.layout(like, recipe.devices, True)} if recipe.shard else {}
    quickly = compiling.options(recipe.devices, small=True)
    return compiling.meanwhile(jax.jit(start, compiler_options=quickly, **layout), key, model)


def _shapes(
    key: PRNGKeyArray, first_state: Callable, recipe: Recipe
) -> tuple[State, Drawn, ClosedJaxpr]:
    """The shapes of the state and of a task, and a program that calls a step's functions.

    The arrays that it closes over show whether the call is under `vmap`, as when only a learning
    rate is mapped.
    """
    is_outermost = hardware.is_outermost()

    def closures() -> tuple:
        state = first_state()
        task, weights = recipe.task(key, state.step), floats(state.params)
        if is_outermost:  # there is no vmap to find
            return state, task
        updates = recipe._update(weights, state.optimizer, weights, jnp.float32(1))
        return state, task, recipe._objective(state.params, task, key), updates

    with hardware.using(devices=() if is_outermost else recipe.devices):
        program, (like, task, *_) = jax.make_jaxpr(closures, return_shape=True)()
    return like, task, program
