"""Averaging the observations, and writing them to a log, a table or TensorBoard."""

import contextlib
import json
import numbers
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dynchain.core.reporter import DictSummary
from dynchain.core.saved_state import is_loading
from dynchain.training._extension import Extension
from dynchain.training.extensions._console import DEFAULT_OUT, erase_bar, flush, stream
from dynchain.training.extensions._snapshot_files import own_path
from dynchain.training.triggers._schedules import get_trigger
from dynchain.training.triggers._values import serialize_trigger
from dynchain.utils._files import replacing
from dynchain.utils._optional import require


class AveragingExtension(Extension):
    """Averages `keys` (default: all) over the iterations between two firings of `trigger`."""

    def __init__(self, keys: Iterable[str] | None, trigger: Any) -> None:
        self._keys = None if keys is None else (keys,) if isinstance(keys, str) else tuple(keys)
        self._trigger = get_trigger(trigger)
        self._summary = DictSummary()

    def _averages(self, trainer: Any) -> dict[str, Any] | None:
        """Count this iteration. If the trigger fires, give the means with the position in training, and start anew."""
        seen = trainer.observation
        self._summary.add(seen if self._keys is None else {key: seen[key] for key in self._keys if key in seen})
        if not (trainer.is_before_training or self._trigger(trainer)):
            return None
        summary, self._summary = self._summary, DictSummary()
        means = {key: float(mean) for key, mean in summary.compute_mean().items()}
        updater = trainer.updater
        return means | {"epoch": updater.epoch, "iteration": updater.iteration, "elapsed_time": trainer.elapsed_time}

    def serialize(self, serializer: Any) -> None:
        serialize_trigger(self._trigger, serializer["_trigger"])
        with contextlib.suppress(KeyError):  # Chainer saves this only for LogReport.
            self._summary.serialize(serializer["_summary"])


def _as_json(entries: list[dict[str, Any]], indent: int | None = None) -> str:
    return json.dumps(entries, indent=indent, default=lambda array: array.tolist())


class _LogFile:
    """A JSON array that grows by writing over its closing bracket."""

    _END = b"\n]"

    def __init__(self, path: str, entries: list[dict[str, Any]]) -> None:
        with replacing(path) as temporary, open(temporary, "wb") as file:
            self._size = file.write(_as_json(entries, 4).encode())
        self.path, self._count = path, len(entries)

    def append_last(self, entries: list[dict[str, Any]]) -> bool:
        """False if the file or the list is no longer as it was left."""
        if len(entries) != self._count + 1 or not os.path.isfile(self.path) or os.path.getsize(self.path) != self._size:
            return False
        with open(self.path, "r+b", buffering=0) as file:
            text, start = b"," + _as_json(entries[-1:], 4)[1:].encode(), file.seek(-len(self._END), os.SEEK_END)
            if file.write(text) != len(text):  # The disk is full.
                file.seek(start)
                file.write(self._END)
                file.truncate()
                return False
        self._size, self._count = start + len(text), len(entries)
        return True


class LogReport(AveragingExtension):
    """Each time `trigger` fires, appends the means of `keys` (default: all) to `log`, and writes that as JSON.

    `postprocess(entry)` may change an entry first. `filename` (or `log_name`) is formatted with the entry; it defaults
    to 'log', and `log_name=None` writes no file. Another run's log is moved into the folder 'earlier-runs'.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        trigger: Any = (1, "epoch"),
        postprocess: Callable[[dict[str, Any]], Any] | None = None,
        filename: Any = None,
        *,
        log_name: Any = "log",
    ) -> None:
        super().__init__(keys, trigger)
        self._postprocess = postprocess
        self._log_name = log_name if filename is None else filename
        self._log: list[dict[str, Any]] = []
        self._file: _LogFile | None = None
        self._has_appended = False

    @property
    def log(self) -> list[dict[str, Any]]:
        """The entries so far."""
        return self._log

    def __call__(self, trainer: Any) -> None:
        if (entry := self._averages(trainer)) is None:
            return
        if self._postprocess is not None:
            self._postprocess(entry)
        self._log.append(entry)
        if self._log_name is not None:
            path = own_path(trainer, os.fspath(self._log_name).format(**entry), self._began_alike)
            self._has_appended = (
                self._file is not None and self._file.path == path and self._file.append_last(self._log)
            )
            if not self._has_appended:
                self._file = _LogFile(path, self._log)

    def _began_alike(self, path: str) -> bool:
        with contextlib.suppress(LookupError, OSError, TypeError, ValueError), open(path, "rb") as file:
            return _as_json(json.load(file)[:1]) == _as_json(self._log[:1])
        return False

    def finalize(self) -> None:
        if self._file is not None and self._has_appended:  # Other extensions may have edited earlier entries.
            with contextlib.suppress(OSError):  # Every entry is in the file already.
                self._file = _LogFile(self._file.path, self._log)

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        text = str(serializer("_log", _as_json(self._log)))
        if is_loading(serializer):
            self._log, self._file = json.loads(text), None


class PrintReport(Extension):
    """Prints the columns `entries` of each new entry of a `LogReport`, given by its name or as an object."""

    def __init__(self, entries: Sequence[str], log_report: Any = "LogReport", out: Any = DEFAULT_OUT) -> None:
        if not isinstance(log_report, str | LogReport):
            raise TypeError(f"PrintReport: log_report must be a LogReport or its name, got {log_report!r}")
        self._entries, self._log_report, self._out = entries, log_report, out
        self._log_len, self._header_is_printed = 0, False

    def __call__(self, trainer: Any) -> None:
        if isinstance(self._log_report, str):
            log = trainer.get_extension(self._log_report).log
        else:
            self._log_report(trainer)
            log = self._log_report.log
        rows: list[Sequence[str]] = [] if self._header_is_printed else [self._entries]
        rows += [[_cell(entry.get(key, "")) for key in self._entries] for entry in log[self._log_len :]]
        self._log_len, self._header_is_printed = len(log), True
        if rows:
            out = stream(self._out)
            erase_bar(out)
            for row in rows:
                # A wide number takes one of the two spaces, and so keeps the columns in line.
                cells = (f"{cell:{max(len(key), 10) + 1}}" for key, cell in zip(self._entries, row))
                out.write(" ".join(cells).rstrip() + "\n")
            flush(out)

    def serialize(self, serializer: Any) -> None:
        if isinstance(self._log_report, LogReport):
            self._log_report.serialize(serializer["_log_report"])


def _cell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral) else str(value)


class TensorBoardReport(AveragingExtension):
    """Each time `trigger` fires, writes the means of `keys` (default: all) as TensorBoard scalars, by iteration.

    `log_dir` is relative to the Trainer's `out`. A resumed run replaces the points logged after its snapshot. During
    the run, `writer` is a tensorboardX `SummaryWriter`, which other extensions may use for images or histograms.
    """

    def __init__(
        self, keys: Iterable[str] | None = None, trigger: Any = (1, "epoch"), log_dir: Any = "tensorboard"
    ) -> None:
        super().__init__(keys, trigger)
        require("tensorboardX", "tensorboard", "TensorBoardReport")
        self._log_dir = log_dir
        self.writer: Any = None

    def _open(self, folder: str, step: int) -> None:
        from tensorboardX import SummaryWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        # The suffix keeps a run that resumes within the second from writing over its first file.
        self.writer = SummaryWriter(folder, filename_suffix=f".{time.time_ns()}")
        events = self.writer.file_writer.event_writer
        events.add_event = events._ev_writer.write_event  # `flush` does not wait for the queue that this passes by.
        self.writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)

    def __call__(self, trainer: Any) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        step = trainer.updater.iteration
        if self.writer is None:  # Not before now: a snapshot may load itself, and so change the step.
            self._open(os.path.abspath(os.path.join(trainer.out, self._log_dir)), step)
        if (entry := self._averages(trainer)) is not None:
            del entry["iteration"]
            # `add_scalar` would replace a key's punctuation, and so merge curves.
            values = [Summary.Value(tag=key, simple_value=value) for key, value in entry.items()]
            self.writer.file_writer.add_summary(Summary(value=values), step)
            self.writer.flush()

    def finalize(self) -> None:
        if self.writer is not None:
            self.writer.close()
            self.writer = None
