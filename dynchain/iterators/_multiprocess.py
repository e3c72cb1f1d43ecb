"""Loading examples in worker processes, each example with a seed of its own."""

import contextlib
import copy
import functools
import hashlib
import json
import os
import pickle
import random
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy

from dynchain.configuration import config
from dynchain.core.saved_state import serialize_optional
from dynchain.iterators._generators import reseed, state_of
from dynchain.iterators._prefetch import PrefetchIterator, Settings, Worker, adopt
from dynchain.iterators._serial import Span, require_positive
from dynchain.iterators._worker_process import WorkerProcess


def _pickled(settings: Settings) -> dict[str, bytes]:
    """Empty for those that cannot travel, of which a worker keeps the values that it started with."""
    result = dict.fromkeys(settings, b"")
    for name, value in settings.items():
        with contextlib.suppress(AttributeError, TypeError, pickle.PicklingError):
            result[name] = pickle.dumps(value)
    return result


def _load_seeded(
    dataset: Any, generators: list[Any], seed: int, span: Span, indices: Sequence[int], settings: dict[str, bytes]
) -> list[Any]:
    adopt({name: pickle.loads(value) if value else getattr(config, name, None) for name, value in settings.items()})
    examples = []
    for position, index in enumerate(indices, span.start):
        digest = hashlib.blake2b(f"{seed} {span.epoch} {position} {index}".encode(), digest_size=32).digest()
        # Both are Mersenne Twisters, so that the same key would give both the same numbers.
        numpy.random.seed(numpy.frombuffer(digest[:16], "<u4"))
        random.seed(int.from_bytes(digest[16:]))
        if (of_torch := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
            of_torch.manual_seed(int.from_bytes(digest[:8]))  # torchvision's transforms draw from it.
        for number, generator in enumerate(generators):
            reseed(generator, number << 256 | int.from_bytes(digest))
        try:
            examples.append(dataset[index])
        except Exception as error:
            error.add_note(f"Raised by example {index} of the dataset.")
            raise
    return examples


def _count_a_seed_taken() -> None:
    """Make the state of `numpy.random` give another seed next time, and yet the same numbers.

    A Mersenne Twister never reads the low 31 bits of its first word again, so they can count. Seeding it starts the
    count afresh, and a snapshot holds it.
    """
    state: Any = numpy.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937" and state["state"]["pos"] > 0:
        word = int(state["state"]["key"][0])
        state["state"]["key"][0] = word & 1 << 31 | (word + 1) % (1 << 31)
        numpy.random.set_state(state)
    else:
        numpy.random.random()


class _Seed:
    """Shared by an iterator and its workers, which must not keep the iterator itself alive."""

    value = 0


class _ProcessWorker:
    """A process that is replaced when it has died, or has done `max_tasks` tasks."""

    def __init__(self, load: Callable[..., list[Any]], seed: _Seed, max_tasks: int | None) -> None:
        self._start = functools.partial(WorkerProcess, load, "data loading worker")
        self._settings: tuple[Settings, dict[str, bytes]] = {}, {}
        self._seed, self._max_tasks = seed, max_tasks
        self._lock, self._closed = threading.Lock(), False
        self._process, self._tasks = self._start(), 0

    def load(self, span: Span, indices: Sequence[int], settings: Settings) -> list[Any]:
        if settings is not self._settings[0]:
            adopt(settings)  # For a worker that this thread forks.
            self._settings = settings, _pickled(settings)
        with self._lock:
            if not self._closed and (not self._process.alive or self._tasks == self._max_tasks):
                self._process.close()
                self._process, self._tasks = self._start(), 0
        self._tasks += 1
        self._process.request(self._seed.value, span, indices, self._settings[1])
        return self._process.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._process.close()


class MultiprocessIterator(PrefetchIterator):
    """`SerialIterator` whose next `n_prefetch` batches are loaded by `n_processes` processes (default: one per core).

    `numpy.random`, `random`, PyTorch's CPU generator and the dataset's own are seeded anew for each example, from the
    state of `numpy.random` when the iterator was made. So random augmentation does not depend on the number of
    workers, and survives a snapshot. Workers keep the copy of the dataset that they started with.

    A wait of `dataset_timeout` seconds gives a `TimeoutWarning`. A worker is replaced after `maxtasksperchild` shares
    of a batch. `shared_mem` has no effect: examples of any size arrive without it.
    """

    class TimeoutWarning(RuntimeWarning):
        """A batch is taking long. Turn this warning into an error to stop waiting."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: Callable | None = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
    ) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.n_processes = require_positive("MultiprocessIterator", "n_processes", n_processes or cores or 1)
        self.n_prefetch = max(n_prefetch, 1)
        self.shared_mem, self.dataset_timeout = shared_mem, dataset_timeout
        if maxtasksperchild is not None:
            require_positive("MultiprocessIterator", "maxtasksperchild", maxtasksperchild)
        self._maxtasksperchild = maxtasksperchild
        self._seed = _Seed()
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def _rewind(self) -> None:
        super()._rewind()
        # The global generator is read and not advanced, which keeps its numbers those of a run with SerialIterator.
        state: Any = numpy.random.get_state(legacy=False)["state"]
        text = repr([numpy.asarray(part).tolist() for part in state.values()])
        for generator in self._dataset_state.generators:
            text += json.dumps(state_of(generator), default=numpy.ndarray.tolist)
        _count_a_seed_taken()
        previous = self._seed.value if self._order is None else 0
        self._seed.value = int.from_bytes(hashlib.blake2b(f"{text} {previous}".encode(), digest_size=7).digest())

    def _create_workers(self) -> Sequence[Worker]:
        for split in self._dataset_state.splits:
            split.was_read = True
        load = functools.partial(_load_seeded, self.dataset, self._dataset_state.generators)
        return [_ProcessWorker(load, self._seed, self._maxtasksperchild) for _ in range(self.n_processes)]

    def _wait(self, future: futures.Future) -> list[Any]:
        if not future.done() and not futures.wait([future], self.dataset_timeout).done:
            message = f"The dataset has given no batch for {self.dataset_timeout} seconds; see dataset_timeout."
            warnings.warn(message, self.TimeoutWarning, stacklevel=2)
        return future.result()

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self._serialize_seed(serializer)

    def _serialize_draws(self, serializer: Any) -> None:
        super()._serialize_draws(serializer)
        self._serialize_seed(serializer)

    def _serialize_seed(self, serializer: Any) -> None:
        self._seed.value = int(serialize_optional(serializer, "seed", self._seed.value))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_seed": copy.copy(self._seed)}
