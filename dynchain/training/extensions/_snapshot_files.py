"""The snapshots in a folder: which to resume from, and which a run may delete."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import re
import string
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from dynchain.serializers._any_format import open_any
from dynchain.serializers._loading import RUN_KEY, FileDeserializer, Source
from dynchain.training._lineage import UNNAMED, Lineage, Stretches, leads_to, stretches_in
from dynchain.utils._dtypes import is_floating

LAST_FINITE, FAILED = ".last-finite", ".failed"
EARLIER_RUNS = "earlier-runs"


def _trained(keys: Iterable[str]) -> list[str]:
    """A Trainer's extensions and triggers hold infinities of their own, such as the best value at the start."""
    keys = list(keys)
    return [key for key in keys if key.startswith("updater/")] or keys


def _count_nonfinite(array: Any) -> int:
    if array is None or not is_floating(array.dtype):
        return 0
    return int(array.size - numpy.count_nonzero(numpy.isfinite(array)))


def make_record(arrays: dict[str, Any], stretches: Stretches) -> dict[str, Any]:
    return {"stretches": stretches, "nonfinite": sum(_count_nonfinite(arrays[key]) for key in _trained(arrays))}


def _read(source: Source, key: str) -> Any:
    return FileDeserializer(source, "", False, None)._load(key, None)


def _version(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns
    return None


class Saved:
    """A snapshot file, with the record that it holds."""

    def __init__(self, path: str, record: dict[str, Any], is_to_come: bool = False) -> None:
        self.path, self.stretches, self._record = path, stretches_in(record), record
        self._replaces = _version(path) if is_to_come else None

    @classmethod
    def read(cls, path: str, iteration_in_name: int = -1) -> Saved:
        with open_any(path) as source:
            if (text := _read(source, RUN_KEY)) is not None:
                return cls(path, json.loads(str(text)))
            iteration = _read(source, "updater/iteration")
            return cls(path, {"stretches": {UNNAMED: iteration_in_name if iteration is None else int(iteration)}})

    @property
    def iteration(self) -> int:
        return self.stretches[max(self.stretches)]

    @property
    def progress(self) -> tuple[Any, ...]:
        numbers = [int(digits) for digits in re.findall(r"\d+", os.path.basename(self.path))]
        return max(self.stretches), self.iteration, numbers

    @property
    def is_written(self) -> bool:
        return _version(self.path) not in (None, self._replaces)

    @functools.cached_property
    def nonfinite(self) -> int:
        if "nonfinite" in self._record:
            return int(self._record["nonfinite"])
        with open_any(self.path) as source:
            return sum(_count_nonfinite(_read(source, key)) for key in _trained(source.all_keys()))


def last_finite(files: list[Saved]) -> Saved:
    """The newest of those with the fewest NaNs and infinities. A sound model may have some, in a mask."""
    return next((file for file in reversed(files) if not file.nonfinite), None) or min(
        reversed(files), key=lambda file: file.nonfinite
    )


def fixed_folder(template: str) -> str | None:
    """None if it has fields. Those may hold slashes of their own, as in '{.observation[main/loss]}'."""
    folder = os.path.dirname(
        "".join(text + "\0" * (field is not None) for text, field, _, _ in string.Formatter().parse(template))
    )
    return None if "\0" in folder else folder


def name_pattern(template: str) -> re.Pattern[str]:
    """Matches the file names that `template` can give. The first group, if there is one, is the iteration."""
    pattern = ""
    for text, field, _, _ in string.Formatter().parse(template):
        if os.path.dirname(text):
            pattern, text = "", os.path.basename(text)
        # A narrow pattern keeps 'snapshot_iter_best' and 'snapshot_iter_5.bak' from being taken.
        value = r"( *\d+)" if str(field).endswith("iteration") else r" *\d+" if str(field).endswith("epoch") else ".+"
        pattern += re.escape(text) + ("" if field is None else value)
    return re.compile(f"{pattern}(?:{re.escape(LAST_FINITE)})?(?<!{re.escape(FAILED)})")


def find_snapshots(folder: Any, template: str) -> tuple[list[Saved], list[ValueError]]:
    """The files that `template` can have named, by run and by progress, and the errors of those that do not open."""
    folder, pattern = os.path.join(folder, fixed_folder(template) or ""), name_pattern(template)
    files, errors = [], []
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if (match := pattern.fullmatch(name)) and os.path.isfile(path := os.path.join(folder, name)):
            try:
                files.append(Saved.read(path, *map(int, match.groups()[:1])))
            except ValueError as error:
                errors.append(error)
            except FileNotFoundError:  # Its run is still going on, and has deleted it.
                continue
    return sorted(files, key=lambda file: file.progress), errors


def to_resume_from(folder: Any, template: str) -> list[Saved]:
    """The snapshots of the latest run, up to the last one from before it diverged."""
    files, errors = find_snapshots(folder, template)
    if errors and not files:
        raise errors[-1]
    for error in errors:
        warnings.warn(f"autoload passes over a snapshot: {error}", stacklevel=2)
    run = [file for file in files if leads_to(file.stretches, files[-1].stretches)]
    if run and (finite := last_finite(run)) is not run[-1]:
        warnings.warn(f"{run[-1].path} holds NaN or infinities, so {finite.path} is resumed", stacklevel=2)
        return run[: run.index(finite) + 1]
    return run


def set_aside(path: str, started_ns: int, warns: bool = True) -> None:
    """Move another run's file out of the way of the run that started at that time."""
    moment = datetime.datetime.fromtimestamp(started_ns // 1000 / 1e6, datetime.UTC)
    folder, name = os.path.split(path)
    os.makedirs(folder := os.path.join(folder, EARLIER_RUNS, f"{moment:%Y%m%d-%H%M%S.%f}"), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):  # A third run has just moved it.
        os.replace(path, os.path.join(folder, name))
        if warns:
            message = f"Other runs' snapshots have the names of this run's, and are moved to {folder}"
            warnings.warn(message, stacklevel=2)


def own_path(trainer: Any, name: Any, is_continued: Callable[[str], bool] = lambda path: True) -> str:
    """The path of a report, with another run's file moved away. A resumed run takes over one that `is_continued`."""
    path, lineage = os.path.join(trainer.out, name), getattr(trainer, "_lineage", None)
    if isinstance(lineage, Lineage) and path not in lineage.written:
        lineage.written.add(path)
        if os.path.isfile(path) and not (lineage.is_resumed and is_continued(path)):
            set_aside(path, lineage.started_ns, warns=False)
    return path


class OwnFiles:
    """The snapshots of one run, oldest first."""

    def __init__(self) -> None:
        self.by_path: dict[str, Saved] = {}

    def inherit(self, files: Iterable[Saved], stretches: Stretches) -> None:
        """Take over those of `files` that the run wrote before it was resumed."""
        earlier = {file.path: file for file in files if file.iteration >= 0 and leads_to(file.stretches, stretches)}
        self.by_path = {path: file for path, file in earlier.items() if path not in self.by_path} | self.by_path

    def add(self, file: Saved) -> None:
        self.by_path.pop(file.path, None)
        self.by_path[file.path] = file

    def move_aside(self, file: Saved) -> None:
        os.replace(file.path, file.path + LAST_FINITE)
        del self.by_path[file.path]
        file.path += LAST_FINITE
        self.add(file)

    def keep(self, count: int) -> None:
        """Delete all but the newest `count` and the last finite one. One that is being written displaces none."""
        written = [file for file in self.by_path.values() if file.is_written]
        if len(written) > count:
            finite = last_finite(written)
            for file in written[:-count]:
                if file is not finite:
                    del self.by_path[file.path]
                    with contextlib.suppress(FileNotFoundError):
                        os.remove(file.path)
