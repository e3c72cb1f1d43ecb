"""The training loop, and what a snapshot of it holds."""

import contextlib
import dataclasses
import itertools
import numbers
import os
import random
import sys
import time
import traceback
from collections.abc import Iterable
from typing import Any

from dynchain.backends.seeding import get_random_state, set_random_state
from dynchain.core.reporter import DictSummary, Reporter
from dynchain.core.saved_state import is_loading, serialize_json, serialize_optional
from dynchain.iterators._generators import serialize_links_generators
from dynchain.serializers import serialize
from dynchain.training._extension import PRIORITY_READER, Extension, reject_keywords
from dynchain.training._freezing import Freezing
from dynchain.training._lineage import Lineage
from dynchain.training._mark import Mark
from dynchain.training._settings import Settings
from dynchain.training.triggers._schedules import get_trigger

SNAPSHOT_FORMAT = 2


@dataclasses.dataclass
class _Entry:
    name: str
    extension: Any
    priority: int
    trigger: Any
    call_before_training: bool


def observe_link(reporter: Reporter, name: str, link: Any) -> None:
    """Register `link` as `name`, and each link inside it as `name/path`."""
    reporter.add_observer(name, link)
    reporter.add_observers(name, link.namedlinks(skipself=True))


class Trainer:
    """Calls `updater.update()`, and then each extension whose trigger fires, until `stop_trigger` fires.

    `observation` holds what was reported in the current iteration. Extensions write their files to the folder `out`.
    """

    def __init__(
        self, updater: Any, stop_trigger: Any = None, out: Any = "result", extensions: Iterable[Any] | None = None
    ) -> None:
        self.updater, self.stop_trigger, self.out = updater, get_trigger(stop_trigger), out
        self.observation: dict[str, Any] = {}
        self.reporter = Reporter()
        for name, optimizer in updater.get_all_optimizers().items():
            observe_link(self.reporter, name, optimizer.target)
        self._extensions: dict[str, _Entry] = {}
        self._done = False
        self._unvisited: list[_Entry] = []  # The extensions still to come in this iteration, the next one last.
        self._interrupted: _Entry | None = None  # One whose trigger has fired, and whose call is to be repeated.
        self._has_failed = False
        self._lineage, self._freezing, self._settings = Lineage(), Freezing(), Settings()
        self._takes_marks = False
        self._mark: tuple[Mark, dict[str, Any]] | None = None  # With the observation of that moment.
        self._start_at: float | None = None
        self._snapshot_elapsed_time = 0.0
        self._final_elapsed_time: float | None = None
        updater.connect_trainer(self)
        for extension in extensions or ():
            self.extend(extension)

    @property
    def is_before_training(self) -> bool:
        """Whether no update has been made, in this run or in the one that it resumes."""
        return self.updater.iteration == 0

    @property
    def elapsed_time(self) -> float:
        """Seconds spent in `run`, those before a snapshot included."""
        if self._final_elapsed_time is not None:
            return self._final_elapsed_time
        if self._start_at is None:
            raise RuntimeError("elapsed_time: training has not started")
        return time.perf_counter() - self._start_at + self._snapshot_elapsed_time

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: Any = None,
        priority: int | None = None,
        *,
        call_before_training: bool = False,
        **kwargs: Any,
    ) -> None:
        """Register a callable that takes the trainer. What is not given here is read from its attributes.

        A name already in use gets a number. `call_before_training` adds one call before the very first update.
        """
        reject_keywords("extend", kwargs)
        if not callable(extension):
            raise TypeError(f"extend: an extension must be callable, got {extension!r}")
        if name is None:
            name = next(filter(None, (getattr(extension, a, None) for a in ("name", "default_name", "__name__"))), None)
        if name is None:
            raise TypeError(f"extend: {extension!r} has no name; pass one")
        if name == "training":
            raise ValueError("extend: the name 'training' is reserved")
        numbered = (f"{name}_{number}" if number else name for number in itertools.count())
        unique = next(candidate for candidate in numbered if candidate not in self._extensions)
        with contextlib.suppress(AttributeError):  # A bound method takes no attributes.
            extension.name = unique
        self._extensions[unique] = _Entry(
            unique,
            extension,
            getattr(extension, "priority", Extension.priority) if priority is None else priority,
            get_trigger(getattr(extension, "trigger", Extension.trigger) if trigger is None else trigger),
            call_before_training,
        )

    def get_extension(self, name: str) -> Any:
        """The extension registered as `name`."""
        if name not in self._extensions:
            raise ValueError(f"there is no extension named {name!r} among {list(self._extensions)}")
        return self._extensions[name].extension

    def run(self, show_loop_exception_msg: bool = True) -> None:
        """Train, once only. Extensions and the updater are finalized however the loop ends."""
        if self._done:
            raise RuntimeError("this Trainer has already finished; make a new one to train further")
        with contextlib.suppress(OSError):  # Only an extension that writes needs the folder.
            os.makedirs(self.out, exist_ok=True)
        entries = sorted(self._extensions.values(), key=lambda entry: -entry.priority)
        self._takes_marks = any(getattr(entry.extension, "_needs_marks", None) is True for entry in entries)
        self._freezing.start(self.updater.get_all_optimizers())
        self._settings.start(self.updater.get_all_optimizers())
        self._start_at = time.perf_counter()
        with contextlib.ExitStack() as finalizers:
            finalizers.callback(self.updater.finalize)
            for finalize in reversed(_methods(entries, "finalize")):
                finalizers.callback(finalize)
            for initialize in _methods(entries, "initialize"):
                initialize(self)
            try:
                self._loop(entries)
            except Exception as error:
                self._has_failed = True
                self._handle(error, entries, show_loop_exception_msg)
                raise
            finally:
                self._unvisited, self._interrupted, self._mark, self._has_failed = [], None, None, False
        self._final_elapsed_time = self.elapsed_time
        self._done = True

    def _loop(self, entries: list[_Entry]) -> None:
        if self.is_before_training:
            self.observation = {}
            with self.reporter.scope(self.observation):
                for entry in entries:
                    if entry.call_before_training:
                        entry.extension(self)
        else:
            with self.reporter.scope(self.observation):
                if self._interrupted is not None:
                    self._call(self._interrupted)
                self._visit()
        backwards = entries[::-1]
        while True:
            if self._takes_marks:
                parts = {
                    "updater": self._serialize_updater,
                    "stop_trigger": getattr(self.stop_trigger, "serialize", None),
                }
                self._take_mark(parts, list(self.updater.get_all_optimizers().values()))
            if self.stop_trigger(self):
                return
            self.observation = {}
            with self.reporter.scope(self.observation):
                self.updater.update()
                self._mark, self._unvisited = None, backwards.copy()
                self._visit()

    def _visit(self) -> None:
        while self._unvisited:
            entry = self._unvisited.pop()
            if entry.trigger(self):
                self._call(entry)

    def _call(self, entry: _Entry) -> None:
        # Others depend on what a writer or an editor reports, so a resumed run repeats one that failed.
        if self._takes_marks and entry.priority > PRIORITY_READER:
            self._take_mark({f"extensions/{entry.name}": getattr(entry.extension, "serialize", None)}, [])
            self._interrupted = entry
        else:
            self._interrupted = None
        entry.extension(self)
        self._mark = self._interrupted = None

    def _take_mark(self, parts: dict[str, Any], optimizers: list[Any]) -> None:
        self._mark = Mark(parts | {"_random_state": _serialize_random_state}, optimizers), dict(self.observation)

    def _entries_before_failure(self) -> dict[str, Any] | None:
        """A snapshot without the step or the call that failed. None if that had already changed weights."""
        if self._mark is None:
            return serialize(self)
        (mark, observation), current = self._mark, self.observation
        if not mark.can_go_back():
            return None
        self.observation = observation
        try:
            return mark.put_back(serialize(self))
        finally:
            self.observation = current

    def _handle(self, error: Exception, entries: list[_Entry], show: bool) -> None:
        if show:  # At once, since the finalizers may take long.
            print(f"Exception in main training loop: {error}", file=sys.stderr)
            traceback.print_tb(error.__traceback__)
        for on_error in _methods(entries, "on_error"):
            try:
                on_error(self, error, error.__traceback__)
            except Exception as second:
                error.add_note(f"An extension's on_error then failed too: {second!r}")

    def serialize(self, serializer: Any) -> None:
        """Save or load the updater, the extensions, the triggers, the clock and the random generators."""
        loading = is_loading(serializer)
        version = int(serialize_optional(serializer, "_format_version", 0 if loading else SNAPSHOT_FORMAT))
        if version > SNAPSHOT_FORMAT:
            raise ValueError(f"this snapshot has format {version}, and this dynchain reads up to {SNAPSHOT_FORMAT}")
        self._freezing.serialize(serializer, self.updater.get_all_optimizers())
        self._settings.serialize(serializer, self.updater.get_all_optimizers())
        self._serialize_updater(serializer["updater"])
        self._settings.serialize_unsaved(serializer, self.updater.get_all_optimizers())
        if hasattr(self.stop_trigger, "serialize"):
            self.stop_trigger.serialize(serializer["stop_trigger"])
        for name, entry in self._extensions.items():
            if hasattr(entry.extension, "serialize"):
                entry.extension.serialize(serializer["extensions"][name])
            if hasattr(entry.trigger, "serialize"):
                entry.trigger.serialize(serializer["extension_triggers"][name])

        iteration = getattr(self.updater, "iteration", None)
        self._lineage.serialize(serializer, int(iteration) if isinstance(iteration, numbers.Integral) else 0)
        elapsed = self._snapshot_elapsed_time if loading or self._start_at is None else self.elapsed_time
        elapsed = float(serializer("_snapshot_elapsed_time", elapsed))
        # The stop trigger has yet to see the last observation.
        scalars = DictSummary()
        scalars.add(self.observation)
        observation = serialize_json(serializer, "_observation", scalars.compute_mean())
        self._serialize_pending(serializer, version)
        # Last, in case some `serialize` draws numbers.
        _serialize_random_state(serializer["_random_state"])
        if loading:
            self._snapshot_elapsed_time, self.observation = elapsed, observation

    def _serialize_updater(self, serializer: Any) -> None:
        self.updater.serialize(serializer)
        for name, optimizer in self.updater.get_all_optimizers().items():
            optimizer.target.serialize_carried_state(serializer[f"state:{name}"])
            serialize_links_generators(serializer[f"generators:{name}"], optimizer.target)

    def _serialize_pending(self, serializer: Any, version: int) -> None:
        """The extensions that get their turn on resuming: snapshots after this one, and all that an error held up."""
        names = [
            entry.name
            for entry in self._unvisited
            if self._has_failed or getattr(entry.extension, "_takes_snapshots", None) is True
        ]
        interrupted = self._interrupted.name if self._has_failed and self._interrupted else ""
        if version < 2:
            names = serialize_json(serializer, "_pending_snapshots", [])
        else:
            names = serialize_json(serializer, "_pending_extensions", names)
            interrupted = str(serialize_optional(serializer, "_interrupted_extension", interrupted))
        if is_loading(serializer):
            self._unvisited = [self._extensions[name] for name in names if name in self._extensions]
            self._interrupted = self._extensions.get(interrupted)


def _methods(entries: list[_Entry], name: str) -> list[Any]:
    return [method for entry in entries if (method := getattr(entry.extension, name, None))]


def _serialize_random_state(serializer: Any) -> None:
    loading, current = is_loading(serializer), get_random_state()
    # Names and shapes depend on the devices that the run has drawn on, so arrays are not loaded in place.
    names = serialize_json(serializer, "names", [] if loading else list(current))  # Chainer saves none.
    arrays = {name: serializer(name, None if loading else current[name]) for name in map(str, names)}
    version, words, gauss = serialize_json(serializer, "python", random.getstate())
    if loading and any(array is not None for array in arrays.values()):
        set_random_state(arrays)
        random.setstate((version, tuple(words), gauss))
