"""Training data that come from the host, a batch at a time."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray

from icljax._core import checks, spread
from icljax._core.pytree import Pytree
from icljax._core.types import PyTree
from icljax.priors import Drawn, Prior
from icljax.prompt import Prompt, Task

_FIELDS, _OPTIONAL = ("x", "y", "query", "target"), ("mask", "truth")
_AHEAD = 2  # batches on the devices, beyond the one in use
IF_FRESH = "if the source never repeats itself, wrap it in train.Stream"


class Stream(Pytree):
    """Marks batches that never repeat, such as live data or a loader that shuffles with no seed.

    A run on a stream resumes on whatever batch comes next. Any other run reads past the batches
    that it has already taken, and is refused if they have changed.
    """

    batches: Iterable


class Batch(Prior):
    """The tasks of one step, on the first axis of every leaf. As a prior, it picks one of them."""

    tasks: Drawn

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.tasks)[0])

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Drawn:
        index = jax.random.randint(key, (), 0, self.size)
        return jax.tree.map(lambda leaf: leaf[index], self.tasks)


def are_batches(source: object) -> bool:
    is_prior = callable(source) or hasattr(source, "sample")
    return isinstance(source, Iterable | Stream) and not is_prior


class Feed:
    """Reads batches, and sends each to the devices before it is needed.

    Attributes:
        first: The first batch, whole and on the host.
        placed: The first batch, spread over the devices.
        fresh: Whether the source is a `Stream`.
    """

    def __init__(self, source: PyTree, devices: Sequence[jax.Device], as_tasks: bool):
        """Without `as_tasks`, a batch may be any pytree of arrays, and keeps its form."""
        self._devices, self._as_tasks, self.fresh = devices, as_tasks, isinstance(source, Stream)
        source = source.batches if self.fresh else source
        if isinstance(source, str | Mapping) or not are_batches(source):
            wanted = "an iterable of batches" if self.fresh else "a prior or an iterable of batches"
            raise ValueError(f"Expected {wanted}; got {type(source).__name__}.")
        items = enumerate(_epochs(source), start=1)
        if (first := next(items, None)) is None:
            raise ValueError("There are no batches. If they are an iterator, it has been used up.")
        self.placed = self._placed(self._checked(*first))
        self.first: Batch = spread.to_host(self.placed)  # every process's tasks together
        self._items = itertools.chain([first], items)
        self._ready: collections.deque[Batch] = collections.deque()

    def move_to(self, devices: Sequence[jax.Device]) -> None:
        """Sends the batches to other devices. Call it before taking any."""
        if devices != self._devices:
            self._devices = devices
            self.placed = self._placed(self.first)

    def take(self, count: int, left: int) -> Iterator[Batch]:
        """The next `count` batches, or those that remain. It reads no more than `left` in all."""
        for taken in range(count):
            wanted = min(1 + _AHEAD, left - taken) - len(self._ready)
            for item in itertools.islice(self._items, wanted):
                self._ready.append(self._placed(self._checked(*item)))
            if not self._ready:
                return
            yield self._ready.popleft()

    def _checked(self, number: int, item: PyTree) -> Batch:
        try:
            if self._as_tasks and not isinstance(item, Task):
                item = _task(item)
            tasks = jax.tree.map(lambda leaf: checks.real("Each part", leaf), item)
            sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(tasks)}
            if (
                len(sizes) != 1
                or sizes & {(), (0,)}
                or (isinstance(tasks, Task) and tasks.prompt.x.ndim != 3)
            ):
                shapes = [leaf.shape for leaf in jax.tree.leaves(tasks)]
                raise ValueError(f"Every array needs the tasks on its first axis; got {shapes}.")
        except ValueError as error:
            raise ValueError(f"Batch {number:,}: {error}") from None
        return Batch(tasks)

    def _placed(self, batch: Batch) -> Batch:
        local = sum(device.process_index == jax.process_index() for device in self._devices)
        even, mesh = batch.size % local == 0, spread.mesh(self._devices)
        where = NamedSharding(mesh, PartitionSpec(spread.AXIS if even else None))
        if local == len(self._devices):
            return jax.device_put(batch, where)
        if not even:
            raise ValueError(f"This process's {local} devices cannot share {batch.size} tasks.")
        return jax.make_array_from_process_local_data(where, jax.tree.map(np.asarray, batch))


def _epochs(source: Iterable) -> Iterator:
    """Reads an iterator once, and starts any other iterable again each time that it ends."""
    while True:
        empty = True
        for item in source:
            empty = False
            yield item
        if empty or isinstance(source, Iterator):
            return


def _task(item: PyTree) -> Task:
    if isinstance(item, tuple | list) and len(item) == len(_FIELDS):
        item = dict(zip(_FIELDS, item, strict=True))
    if not isinstance(item, Mapping) or not {*_FIELDS} <= item.keys() <= {*_FIELDS, *_OPTIONAL}:
        got = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise ValueError(
            "Expected an icljax.Task, the four arrays (x, y, query, target), or a dict of those "
            f"and perhaps mask and truth; got {got}."
        )
    if np.ndim(item["x"]) != 3:
        raise ValueError(f"x must have shape (tasks, n, d); got {tuple(np.shape(item['x']))}.")
    prompt = Prompt(item["x"], item["y"], item["query"], item.get("mask"))
    return Task(prompt, item["target"], item.get("truth"))
