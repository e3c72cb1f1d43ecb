"""Saving a run at intervals, and finding those files again."""

import contextlib
import os
import re
import string
from collections.abc import Callable
from typing import Any

from dynchain.serializers import load_hdf5, load_npz, serialize
from dynchain.training._extension import Extension
from dynchain.training.extensions.snapshot_writers import SimpleWriter


def _find_snapshots(folder: Any, template: str) -> list[str]:
    """The files that `template` can have named, oldest first."""
    subfolder, name = os.path.split(template)
    folder = os.path.join(folder, subfolder)
    pattern = ""
    for text, field, _, _ in string.Formatter().parse(name):
        # A narrow pattern keeps 'snapshot_iter_best' and 'snapshot_iter_5.bak' from being taken, and deleted.
        value = "" if field is None else r" *\d+" if field.endswith(("iteration", "epoch")) else ".+"
        pattern += re.escape(text) + value
    ages = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if re.fullmatch(pattern, name) and not name.startswith(".partial-"):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError):
                ages[path] = (os.stat(path).st_mtime_ns, [int(digits) for digits in re.findall(r"\d+", name)])
    return sorted(ages, key=ages.__getitem__)


class _Snapshot(Extension):
    trigger = (1, "epoch")
    priority = -100  # Last, so that the other extensions' state includes this iteration.
    _takes_snapshots = True

    def __init__(
        self, target: Any, condition: Any, writer: Any, filename: Any, on_error: bool, n_retains: int, autoload: bool
    ) -> None:
        self.filename = filename if callable(filename) else os.fspath(filename)
        if (autoload or n_retains > 0) and (callable(filename) or "{" in os.path.dirname(self.filename)):
            raise ValueError("snapshot: n_retains and autoload need a filename template with a fixed folder")
        self._target, self.condition, self.writer = target, condition, writer
        self._snapshot_on_error, self.n_retains, self.autoload = on_error, n_retains, autoload
        self._written_to: Any = None

    def initialize(self, trainer: Any) -> None:
        if self.autoload and (paths := _find_snapshots(trainer.out, self.filename)):
            with open(paths[-1], "rb") as file:
                load = load_hdf5 if file.read(4) == b"\x89HDF" else load_npz
            load(paths[-1], trainer if self._target is None else self._target)

    def __call__(self, trainer: Any) -> None:
        if self.condition is None or self.condition():
            self._write(trainer)

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        if self._snapshot_on_error:
            self._write(trainer)

    def _write(self, trainer: Any) -> None:
        filename = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        self.writer(filename, trainer.out, serialize(trainer if self._target is None else self._target))
        self._written_to = trainer.out
        self._remove_old()

    def _remove_old(self) -> None:
        # Only finished files are found, so a snapshot still being written cannot displace one.
        if self.n_retains > 0 and self._written_to is not None:
            for path in _find_snapshots(self._written_to, self.filename)[: -self.n_retains]:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)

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
    `n_retains` keeps only that many of the newest files, and `autoload` resumes from the newest, if there is one.
    """
    if savefun is not None and writer is not None:
        raise TypeError("snapshot: pass savefun to the writer, and not beside it")
    if writer is None:
        writer = SimpleWriter() if savefun is None else SimpleWriter(savefun)
    return _Snapshot(target, condition, writer, filename, snapshot_on_error, n_retains, autoload)


def snapshot_object(target: Any, filename: Any, savefun: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """`snapshot` of one object, such as a model."""
    return snapshot(savefun, filename, target=target, **kwargs)
