"""Small aids: serialization round trips, a trainer with nothing to train, and version requirements."""

import importlib
import importlib.metadata
import os
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from dynchain.compat._alias import CHAINER_VERSION
from dynchain.testing.attr import _skip
from dynchain.utils._helpers import tempdir
from dynchain.utils._optional import require


def save_and_load(src: Any, dst: Any, filename: str, saver: Callable[..., Any], loader: Callable[..., Any]) -> None:
    """Save `src` to a temporary file with `saver(path, src)`, and read it into `dst` with `loader(path, dst)`."""
    with tempdir() as folder:
        path = os.path.join(folder, filename)
        saver(path, src)
        loader(path, dst)


def save_and_load_npz(src: Any, dst: Any) -> None:
    """Pass the state of `src` to `dst` through an .npz file."""
    from dynchain.serializers import load_npz, save_npz

    save_and_load(src, dst, "state.npz", save_npz, load_npz)


def save_and_load_hdf5(src: Any, dst: Any) -> None:
    """Pass the state of `src` to `dst` through an HDF5 file."""
    from dynchain.serializers import load_hdf5, save_hdf5

    save_and_load(src, dst, "state.h5", save_hdf5, load_hdf5)


def get_trainer_with_mock_updater(
    stop_trigger: Any = (10, "iteration"), iter_per_epoch: int = 10, extensions: Iterable[Any] | None = None
) -> Any:
    """A Trainer whose updater is a mock that only counts iterations and epochs: for testing extensions and triggers."""
    from dynchain.training import Trainer

    updater = mock.Mock(iteration=0, epoch=0, epoch_detail=0, is_new_epoch=True, previous_epoch_detail=None)
    updater.get_all_optimizers.return_value = {}

    def update() -> None:
        updater.update_core()
        updater.iteration += 1
        updater.epoch, position = divmod(updater.iteration, iter_per_epoch)
        updater.is_new_epoch = position == 0
        updater.previous_epoch_detail = (updater.iteration - 1) / iter_per_epoch
        updater.epoch_detail = updater.iteration / iter_per_epoch

    updater.update = update
    trainer = Trainer(updater, stop_trigger)
    for extension in extensions or ():
        trainer.extend(extension)
    return trainer


def _installed(requirement: str) -> bool:
    wanted = require("packaging.requirements", "test", "with_requires").Requirement(requirement)
    try:
        version = CHAINER_VERSION if wanted.name == "chainer" else importlib.metadata.version(wanted.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return wanted.specifier.contains(version, prereleases=True)


def with_requires(*requirements: str) -> Callable[[Any], Any]:
    """Decorator that skips a test unless every requirement, such as 'numpy>=2.1', is installed."""
    met = all(map(_installed, requirements))
    return lambda test: _skip(test, None if met else f"requires {', '.join(requirements)}")


def without_requires(*requirements: str) -> Callable[[Any], Any]:
    """Decorator that skips a test if every requirement is installed."""
    met = all(map(_installed, requirements))
    return lambda test: _skip(test, f"requires the absence of {', '.join(requirements)}" if met else None)


def run_module(name: str, file: str) -> None:
    """`run_module(__name__, __file__)` at the end of a test file runs it with pytest when it is the main script."""
    if name == "__main__":
        raise SystemExit(require("pytest", "test", "run_module").main([file, "-v"]))
