"""The host's side of a run: the state on the devices, and its history."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core import checks, cores, spread
from icljax._core.pytree import Pytree
from icljax._core.types import PyTree
from icljax._evaluate import Plan, scorer, sizes, together
from icljax.model import Transformer, module_of, rolling
from icljax.priors import population
from icljax.prompt import Task
from icljax.train import _dispatch
from icljax.train._batches import IF_FRESH, Batch, Feed
from icljax.train._checkpoint import _checksum
from icljax.train._checkpoint._folder import Checkpoints, History, different_run
from icljax.train._recipe import Recipe
from icljax.train._stacks import Stacks
from icljax.train._step import Info, State
from icljax.train._trainable import select

# Called with a record and the model at that step.
Callback: TypeAlias = Callable[[dict, PyTree], None]


class Run(Pytree):
    """The result of `pretrain`.

    Attributes:
        model: The trained model. A module has its dropout off, and a linen one is a function.
        params: What trained: the model again, a module's weights, or the argument of `build`.
        losses: The loss of each step's batch, before its update.
        evaluations: The records of the steps at which the model was evaluated.
    """

    model: PyTree
    params: PyTree
    losses: Float[Array, " steps"]
    evaluations: tuple[dict, ...] = ()


class NonFiniteLoss(FloatingPointError):
    """Training stopped at a loss, gradient or update that was not finite.

    Attributes:
        run: The steps before it.
    """

    run: Run


class Driver:
    """Holds a run's state on the devices, and takes its steps there.

    On the devices, the given `runs` of like layers are rolled into loops, which compile faster.
    Checkpoints, callbacks and the result get the model with its layers apart again.
    """

    def __init__(
        self,
        key: PRNGKeyArray,
        like: State,
        recipe: Recipe,
        most: int,
        feed: Feed | None,
        runs: tuple[rolling.Repeat, ...],
    ):
        """Compiles up to `most` steps for a state with the shapes of `like`, if they will fit."""
        self.history, self._began, self._norm = History(), time.monotonic(), 0.0
        self._checkpoints: Checkpoints | None = None
        self._most, self._feed, self._runs = most, feed, runs
        self.devices = recipe.devices
        self._layout = spread.layout(like, recipe.devices, recipe.shard)
        everywhere = spread.layout(0, recipe.devices, False)
        self._run = _dispatch.compiled_steps(most, self._layout, everywhere)
        self._key, self._recipe, self._one = spread.place((key, recipe, np.int32(1)), everywhere)
        if feed:
            feed.move_to(recipe.devices)
        like = jax.tree.map(lambda a, where: a.update(sharding=where), like, self._layout)
        placed = self._recipe.replace(prior=feed.placed) if feed else self._recipe
        weights = sum(leaf.size for leaf in jax.tree.leaves(like.params))
        sizes.check_program(
            f"Training {weights:,} weights with batch_size={recipe.batch_size}, "
            f"context={recipe.context[1]} and queries={recipe.queries}",
            self._run.trace(self._key, like, placed, self._one),
            recipe.devices,
            "Lower one of them, or the model's width or depth; or try remat or micro_batch.",
            besides=sizes.nbytes(like.params) // (len(recipe.devices) if recipe.shard else 1),
        )
        self._build = builder(recipe)

    @property
    def done(self) -> int:
        return len(self.history.losses)

    def begin(self, state: State) -> None:
        self._state = state if self._recipe.shard else spread.place(state, self._layout)

    def unrolled(self) -> State:
        return self._given_out(self._state, lambda state: _unrolled(state, self._runs))

    def _given_out(self, tree: PyTree, unroll: Callable[[PyTree], PyTree]) -> PyTree:
        return spread.to_host(tree, unroll) if cores.are_hidden(self.devices) else unroll(tree)

    def resume(self, checkpoints: Checkpoints, steps: int) -> None:
        """Continues from the latest checkpoint if there is one, and saves there from now on."""
        self._checkpoints = checkpoints
        if found := checkpoints.resume(self.unrolled(), steps):
            state, self.history = found
            self._state = jax.device_put(_rolled(state, self._state, self._runs), self._layout)
            if self._feed and (reason := self._skip_batches(self._feed)):
                raise different_run(checkpoints.latest, f"{reason} ({IF_FRESH})")
        checkpoints.begin()

    def _skip_batches(self, feed: Feed) -> str | None:
        """Reads past the batches that the run has taken. If they have changed, it says how."""
        before = self.history.batches  # an older checkpoint has no checksums
        if feed.fresh:
            self.history.batches = before or [0] * self.done
            return None
        self.history.batches = sums = []
        for index, batch in enumerate(feed.take(self.done, self.done)):
            sums.append(int(_checksum.of_tree(batch)))
            if before and before[index] != sums[index]:
                return f"batch {index + 1:,} differs"
        if len(sums) < self.done:
            return f"it took {self.done:,} batches, and these end after {len(sums):,}"
        return None

    def advance(self, count: int, left: int) -> None:
        """Takes up to `count` of the `left` steps, and waits only for the last."""
        if self._checkpoints is not None:
            self._checkpoints.check()
        if self._feed is not None:
            return self._advance_on(self._feed.take(count, left))
        count = min(count, self._most)
        self._state, infos = self._run(self._key, self._state, self._recipe, self._count(count))
        self._note(*(np.asarray(array)[:count] for array in infos))

    def _count(self, count: int) -> Array:
        return jax.make_array_from_callback((), self._one.sharding, lambda _: np.int32(count))

    def _advance_on(self, batches: Iterator[Batch]) -> None:
        infos, sums = list[Info](), list[Array]()
        with self._saving_on_error():
            try:
                for batch in batches:
                    if self._checkpoints is not None:
                        sums.append(_checksum.of_tree(batch))
                    # After a step that failed, the device takes no more. The host need not wait.
                    count = infos[-1].ok[0].astype(np.int32) if infos else self._one
                    recipe = self._recipe.replace(prior=batch)
                    self._state, info = self._run(self._key, self._state, recipe, count)
                    infos.append(info)
            finally:
                self.history.batches += map(int, sums)
                if infos:
                    self._note(*map(np.concatenate, zip(*infos, strict=True)))

    def _note(self, losses: np.ndarray, norms: np.ndarray, ok: np.ndarray) -> None:
        self.history.losses += losses[ok].tolist()
        self._norm = float(norms[-1])
        if not ok.all():
            raise self._failure(losses[ok.argmin()], norms[ok.argmin()])

    def record(self, window: int) -> dict:
        return {
            "step": self.done,
            "loss": float(np.mean(self.history.losses[-((self.done - 1) % window + 1) :])),
            "gradient_norm": self._norm,
            "seconds": round(time.monotonic() - self._began, 3),
        }

    def evaluate(self, scores: Callable[[PyTree], dict], record: dict) -> None:
        """Adds held-out scores to a record."""
        record["evaluation"] = jax.tree.map(float, scores(self._state.params))
        self.history.evaluations.append({"step": self.done} | record["evaluation"])

    def call(self, callback: Callback, record: dict) -> None:
        with self._saving_on_error():
            params = self._given_out(spread.snapshot(self._state.params), self._unroll)
            callback(record, module_of(self._build(params)))

    def _unroll(self, params: PyTree) -> PyTree:
        return rolling.unroll(params, self._runs)

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if jax.process_count() == 1:  # the other processes would never join the save
                self.save()
            raise

    def save(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.save(self.unrolled(), self.history)

    def end(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.end()

    def result(self) -> Run:
        params = spread.to_host(self._state.params, self._unroll)
        losses = jax.device_put(np.array(self.history.losses))
        return Run(module_of(self._build(params)), params, losses, tuple(self.history.evaluations))

    def _failure(self, loss: float, norm: float) -> NonFiniteLoss:
        what = "loss" if not np.isfinite(loss) else "update" if np.isfinite(norm) else "gradient"
        self.end()
        latest = self._checkpoints and self._checkpoints.latest
        error = NonFiniteLoss(
            f"The {what} is not finite at step {self.done + 1} (loss {loss:.4g}). "
            + (f"The last good checkpoint is {latest}. " if latest else "No checkpoint was saved. ")
            + "Likely causes: too high a learning rate, a solver whose steps are too large, NaN "
            "from the prior, a label that is not one of the classes, or one outside bins that "
            "have no tails."
        )
        error.run = self.result()
        return error


def builder(recipe: Recipe) -> Callable[[PyTree], PyTree]:
    """Under jit a constructor checks no values, so it accepts whatever training has reached."""
    return jax.jit(recipe._model) if recipe.build else recipe._model


def held_out(key: PRNGKeyArray, recipe: Recipe, tasks: int) -> Callable[[PyTree], dict]:
    """A function from the weights to the mean and standard error of each held-out score."""
    recipe = recipe.replace(prior=population(recipe.prior))
    build, score = builder(recipe), scorer(recipe.devices)
    metrics, shapes = (("loss", recipe._loss),), (tasks, recipe.context, recipe.queries)

    def scores(params: PyTree) -> dict:
        model, tokens = build(params), recipe.context[1] + recipe.queries
        usual = isinstance(model, Transformer) or (callable(model) and not callable(recipe.loss))
        usual &= isinstance(jax.eval_shape(recipe.task, key), Task)
        at_once = together(
            tokens, recipe.micro_batch or -(-recipe.batch_size // len(recipe.devices))
        )
        plan = Plan(recipe.devices, recipe.shard, at_once, recipe._is_direct(params))
        given = key, model, recipe.prior
        if cores.are_hidden(recipe.devices):  # the user's arrays may be tied to JAX's own device
            given = spread.send(given, spread.layout(0, recipe.devices, False))
        found = score(*given, *shapes, metrics, usual, plan)
        found = found if checks.is_traced(found) else spread.to_host(found)
        return {name: {"mean": each.mean, "stderr": each.stderr} for name, each in found.items()}

    return scores


def _unrolled(state: State, runs: tuple[rolling.Repeat, ...]) -> State:
    if isinstance(state.optimizer, Stacks):
        params = rolling.unroll(state.params, runs)
        return State(params, state.optimizer.apart(), state.step, select(params, None))
    return _changed(state, rolling.unroll, runs)


def _rolled(state: State, like: State, runs: tuple[rolling.Repeat, ...]) -> State:
    if isinstance(like.optimizer, Stacks):
        params, optimizer = (
            rolling.roll(state.params, runs),
            like.optimizer.holding(state.optimizer),
        )
        return State(params, optimizer, state.step, like.trainable)
    return _changed(state, rolling.roll, runs)


def _changed(state: State, change: Callable, runs: tuple[rolling.Repeat, ...]) -> State:
    """Rolls or unrolls a state. Layers are rolled only in a run where every weight trains."""
    if not runs:
        return state
    state = change(state, runs)
    return state.replace(trainable=select(state.params, None))
