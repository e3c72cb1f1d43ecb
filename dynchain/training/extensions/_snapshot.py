"""Saving a run at intervals."""

import contextlib
import json
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.serializers import serialize
from dynchain.serializers._any_format import open_any
from dynchain.serializers._loading import RUN_KEY, FileDeserializer
from dynchain.training._extension import Extension
from dynchain.training._lineage import Lineage, Stretches
from dynchain.training._trainer import Trainer
from dynchain.training.extensions import _snapshot_files as files
from dynchain.training.extensions.snapshot_writers import QueueWriter, SimpleWriter, StandardWriter
from dynchain.utils._files import remove_abandoned


class _Snapshot(Extension):
    trigger = (1, "epoch")
    priority = -100  # Last, so that the other extensions' state includes this iteration.
    _takes_snapshots = True

    def __init__(
        self, target: Any, condition: Any, writer: Any, filename: Any, on_error: bool, n_retains: int, autoload: bool
    ) -> None:
        self.filename = filename if callable(filename) else os.fspath(filename)
        if (autoload or n_retains > 0) and (callable(filename) or files.fixed_folder(self.filename) is None):
            raise ValueError("snapshot: n_retains and autoload need a filename template with a fixed folder")
        self._target, self.condition, self.writer = target, condition, writer
        self._snapshot_on_error, self.n_retains, self.autoload = bool(on_error), n_retains, autoload
        self._needs_marks = self._snapshot_on_error and (target is None or isinstance(target, Trainer))
        self._own, self._lineage, self._has_inherited = files.OwnFiles(), Lineage(), False

    def initialize(self, trainer: Any) -> None:
        if self.condition is None:
            self._refuse_shards(trainer)
        if self.autoload and (run := files.to_resume_from(trainer.out, self.filename)):
            self._load(trainer, run[-1].path)

    def _refuse_shards(self, trainer: Any) -> None:
        """At the start, and not after an epoch of training that cannot be saved."""
        saved = self._saved_object(trainer)
        for each in saved.updater.get_all_optimizers().values() if isinstance(saved, Trainer) else [saved]:
            if (shards := getattr(each, "_shards", None)) is not None:
                shards.require_whole()

    def _load(self, trainer: Any, path: str) -> None:
        with open_any(path) as source:
            FileDeserializer(source, "", True, None).load(self._saved_object(trainer))

    def _saved_object(self, trainer: Any) -> Any:
        return trainer if self._target is None else self._target

    def __call__(self, trainer: Any, more_entries: dict[str, Any] | None = None) -> None:
        if self.condition is None or self.condition():
            self._write(trainer, serialize(self._saved_object(trainer)) | (more_entries or {}))

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        if not self._snapshot_on_error:
            return
        saved = self._saved_object(trainer)
        arrays = saved._entries_before_failure() if isinstance(saved, Trainer) else serialize(saved)
        if arrays is not None:
            self._write(trainer, arrays, is_after_error=True)
        else:
            self.writer(filename := f"{self._name_file(trainer)}{files.FAILED}", trainer.out, serialize(saved))
            exc.add_note(f"The failed step had already changed weights, so {filename} is for looking at, not resuming.")

    def _name_file(self, trainer: Any) -> Any:
        return self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)

    def _lineage_of(self, trainer: Any) -> Lineage:
        return trainer._lineage if isinstance(trainer, Trainer) else self._lineage

    def _stretches(self, trainer: Any) -> Stretches:
        iteration = trainer.updater.iteration
        return self._lineage_of(trainer).at(int(iteration) if isinstance(iteration, numbers.Integral) else 0)

    def _write(self, trainer: Any, arrays: dict[str, Any], is_after_error: bool = False) -> None:
        filename, stretches = self._name_file(trainer), self._stretches(trainer)
        path, record = os.path.join(str(trainer.out), str(filename)), files.make_record(arrays, stretches)
        if RUN_KEY in arrays or self.autoload or self.n_retains > 0:
            arrays[RUN_KEY] = numpy.asarray(json.dumps(record))
        self._look_around(trainer.out, path, stretches, self._lineage_of(trainer))
        if (old := self._own.by_path.get(path)) is not None:
            if is_after_error and old.is_written and old.stretches == stretches:
                return
            if record["nonfinite"] and old.nonfinite < record["nonfinite"]:
                self._spare(old)
        new = files.Saved(path, record, is_to_come=True)
        self.writer(filename, trainer.out, arrays)
        self._own.add(new)
        self._remove_old()

    def _look_around(self, folder: Any, path: str, stretches: Stretches, lineage: Lineage) -> None:
        """Find the files from before a resume that this run may delete or replace, and spare one of another run."""
        if not self._has_inherited and not callable(self.filename):
            self._has_inherited = True
            remove_abandoned(os.path.dirname(path), files.name_pattern(self.filename))
            if self.n_retains > 0:
                self._own.inherit(files.find_snapshots(folder, self.filename)[0], stretches)
        if path not in self._own.by_path and os.path.isfile(path):
            may_be_own = lineage.is_resumed  # If it has no record, or is where the run diverged.
            with contextlib.suppress(ValueError):  # It is in a format of the program's own.
                self._own.inherit([old := files.Saved.read(path)], stretches)
                may_be_own &= old.iteration < 0 or (old.nonfinite > 0 and min(old.stretches) in stretches)
            if not (may_be_own or path in self._own.by_path or path in lineage.written):
                files.set_aside(path, lineage.started_ns)
        lineage.written.add(path)

    def _spare(self, old: files.Saved) -> None:
        """A run that has diverged must not write over its last finite snapshot."""
        if isinstance(self.writer, StandardWriter | QueueWriter):
            self.writer.finalize()
        if old.is_written and old is files.last_finite(list(self._own.by_path.values())):
            self._own.move_aside(old)

    def _remove_old(self) -> None:
        if self.n_retains > 0:
            self._own.keep(self.n_retains)

    def finalize(self) -> None:
        if hasattr(self.writer, "finalize"):
            self.writer.finalize()
        self._remove_old()


def snapshot(
    savefun: Callable[..., Any] | None = None,
    filename: Any = "snapshot_iter_{.updater.iteration}",
    *,
    target: Any = None,
    condition: Callable[[], bool] | None = None,
    writer: Any = None,
    snapshot_on_error: bool = False,
    n_retains: int = -1,
    autoload: bool = False,
) -> Any:
    """An extension that saves `target` (default: the Trainer) atomically, by default once an epoch, as .npz.

    `filename` is formatted with the trainer, or is a function of it. Nothing is saved while `condition()` is false.
    `n_retains` keeps that many of the run's newest files, and its last finite one. `autoload` resumes the latest run
    in the folder, if there is one. `snapshot_on_error` saves the state from before a step that fails.
    Another run's file of the same name is moved into the folder 'earlier-runs'.
    """
    if savefun is not None and writer is not None:
        raise TypeError("snapshot: pass savefun to the writer, and not beside it")
    if writer is None:
        writer = SimpleWriter() if savefun is None else SimpleWriter(savefun)
    return _Snapshot(target, condition, writer, filename, snapshot_on_error, n_retains, autoload)


def snapshot_object(target: Any, filename: Any, savefun: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """`snapshot` of one object, such as a model."""
    return snapshot(savefun, filename, target=target, **kwargs)
