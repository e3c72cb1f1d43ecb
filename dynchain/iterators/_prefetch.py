"""Loading the next batches in the background."""

import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, Protocol, Self

from dynchain.configuration import config, global_config
from dynchain.core.saved_state import is_loading
from dynchain.iterators._generators import state_of
from dynchain.iterators._serial import EpochIterator, Span, require_positive

Settings = dict[str, Any]
_LONGEST_WAIT = 5
"""Seconds, for a batch that is no longer wanted, from a dataset that may hang."""


def _current_settings() -> Settings:
    return vars(global_config) | vars(config)


def _are_same(first: Settings, second: Settings) -> bool:
    return first.keys() == second.keys() and all(value is second[name] for name, value in first.items())


def adopt(settings: Settings) -> None:
    """Give this thread the settings of the one that asked for the batch."""
    vars(config).clear()
    vars(config).update(settings)


class Worker(Protocol):
    def load(self, span: Span, indices: Sequence[int], settings: Settings) -> list[Any]: ...

    def close(self) -> None: ...


class _Pool:
    """A thread for each worker. They are daemons, so that a dataset that hangs cannot keep the program alive."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._tasks: queue.SimpleQueue[tuple[Future, Span, Sequence[int], Settings] | None] = queue.SimpleQueue()
        self.settings: Settings = {}
        self.owner = os.getpid()
        self._closed = False
        for worker in workers:
            threading.Thread(target=self._serve, args=(worker,), name="dynchain-loader", daemon=True).start()

    def submit(self, span: Span, indices: Sequence[int]) -> list[Future]:
        """Share the examples of a span among the workers."""
        step = -(-len(indices) // len(self.workers)) or 1
        futures: list[Future] = []
        for offset in range(0, len(indices), step):
            part = indices[offset : offset + step]
            futures.append(Future())
            share = Span(span.epoch, span.start + offset, span.start + offset + len(part))
            self._tasks.put((futures[-1], share, part, self.settings))
        return futures

    def _serve(self, worker: Worker) -> None:
        while (task := self._tasks.get()) and not self._closed:
            future, span, indices, settings = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(worker.load(span, indices, settings))
                except BaseException as error:
                    future.set_exception(error)
            del task, future

    def close(self) -> None:
        if os.getpid() != self.owner:  # A forked copy of the iterator must leave the parent's workers alone.
            return
        self._closed = True
        for worker in self.workers:
            self._tasks.put(None)
            worker.close()


class PrefetchIterator(EpochIterator):
    """Keeps workers loading the `n_prefetch` batches after the one last returned.

    An epoch's order is drawn when `SerialIterator` would draw it, and nothing is loaded from an order not yet drawn.
    So both iterators leave the random generator in the same state, and a snapshot need not hold what was prefetched.
    """

    n_prefetch = 1

    def __init__(self, *args: Any) -> None:
        self._pool: _Pool | None = None
        self._pending: dict[Span, list[Future]] = {}
        super().__init__(*args)

    def _create_workers(self) -> Sequence[Worker]:
        raise NotImplementedError

    def _wait(self, future: Future) -> list[Any]:
        return future.result()

    def __next__(self) -> list[Any]:
        self._leave_parents_workers()
        batch = self._advance()
        try:
            if self._pool is None:
                self._pool = _Pool(self._create_workers())
                self._close_pool = weakref.finalize(self, self._pool.close)
            if not _are_same(settings := _current_settings(), self._pool.settings):
                self._discard_pending()
                self._pool.settings = settings
            futures = [
                future
                for span, indices in batch
                for future in self._pending.pop(span, []) or self._pool.submit(span, indices)
            ]
            self._prefetch(self._pool)
            return [example for future in futures for example in self._wait(future)]
        except KeyboardInterrupt:
            self.finalize()
            raise
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError("the dataset raised StopIteration") from error

    def _prefetch(self, pool: _Pool) -> None:
        upcoming: list[Span] = []
        epoch, position = self.epoch, self.current_position
        for _ in range(self.n_prefetch):
            if spans := self._batch_spans(epoch, position):
                upcoming += [span for span in spans if self._order is None or span.epoch == self.epoch]
                epoch, _, position = spans[-1]
                if position == self._epoch_size:
                    epoch, position = epoch + 1, 0
        kept = {span: self._pending.pop(span, []) or pool.submit(span, self._indices(span)) for span in upcoming}
        self._discard_pending()
        self._pending = kept

    def _leave_parents_workers(self) -> None:
        """In a forked copy, the threads that would finish the pending batches do not exist."""
        if self._pool is not None and self._pool.owner != os.getpid():
            self._pool, self._pending = None, {}

    def _discard_pending(self) -> None:
        self._leave_parents_workers()
        while self._pending:
            for future in self._pending.popitem()[1]:
                future.cancel()

    def reset(self) -> None:
        self._discard_pending()
        super().reset()

    def serialize(self, serializer: Any) -> None:
        if is_loading(serializer):
            self.finalize()
        super().serialize(serializer)

    def finalize(self) -> None:
        """Stop the workers. They start again if another batch is asked for."""
        self._discard_pending()
        if self._pool is not None:
            self._pool = None
            self._close_pool()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_pending": {}, "_close_pool": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__setstate__(self.__getstate__())
        return duplicate


class _Examples(list[Any]):
    states: dict[int, Any]
    """Those of the dataset's generators, once these were loaded."""


class _ThreadWorker:
    def __init__(self, dataset: Any, generators: list[Any]) -> None:
        self._dataset, self._generators = dataset, generators

    def load(self, span: Span, indices: Sequence[int], settings: Settings) -> list[Any]:
        adopt(settings)
        examples = _Examples([self._dataset[index] for index in indices])
        examples.states = dict(enumerate(map(state_of, self._generators)))
        return examples

    def close(self) -> None:
        """The pool ends the thread, and there is nothing else to release."""


class MultithreadIterator(PrefetchIterator):
    """`SerialIterator` whose next batch is loaded by `n_threads` threads while the current one is in use.

    Threads that share a random generator draw in the order of their timing. So augmentation is repeatable, and survives
    a snapshot, only with one thread and a generator of the dataset's own, or in a `MultiprocessIterator`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: Callable | None = None,
    ) -> None:
        self.n_threads = require_positive("MultithreadIterator", "n_threads", n_threads)
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def _create_workers(self) -> Sequence[Worker]:
        return [_ThreadWorker(self.dataset, self._dataset_state.generators)] * self.n_threads

    def _wait(self, future: Future) -> list[Any]:
        examples = future.result()
        self._dataset_state.before_prefetch = examples.states if self._pending else {}
        return examples

    def _discard_pending(self) -> None:
        self._leave_parents_workers()
        if self._dataset_state.generators:  # A thread that ran on would draw from them after a load or a reset.
            wait([each for futures in self._pending.values() for each in futures if not each.cancel()], _LONGEST_WAIT)
        self._dataset_state.before_prefetch = {}
        super()._discard_pending()
