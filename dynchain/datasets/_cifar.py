"""CIFAR-10 and CIFAR-100."""

import io
import pathlib
import pickle
import pickletools
import tarfile
from typing import Any

import numpy

from dynchain.dataset._download import download
from dynchain.datasets._cache import Arrays, cache_path, cached_arrays, image_dataset
from dynchain.utils._checks import require_choice

_URL = "https://www.cs.toronto.edu/~kriz/{}-python.tar.gz"
_MD5 = {"cifar-10": "c58f30108f718f92721af3b95e74349a", "cifar-100": "eb9058c3a382ffc7106e4002c42a8d85"}
_BATCHES = {
    "cifar-10": {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    "cifar-100": {"train": ["train"], "test": ["test"]},
}
_MAX_BYTES = 1 << 29
_MAX_MEMBERS = 100


class _Inert:
    """Takes the place of whatever a pickle would call, and only keeps the state that it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is no part of the data")


def _parse_batch(data: bytes) -> tuple[numpy.ndarray, numpy.ndarray]:
    # The unpickler would allocate whatever a length or a memo index declares. This pass reads only what is there.
    for opcode, index, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and index > len(data):  # type: ignore[operator]
            raise ValueError(f"it declares a memo of {index} entries")
    entries = _DataUnpickler(io.BytesIO(data), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in entries.items()}
    labels = numpy.array(batch.get("fine_labels") or batch["labels"], numpy.uint8)
    _, shape, _, fortran, pixels = batch["data"].state
    if shape != (len(labels), 3072):
        raise ValueError(f"it has images of shape {shape} for {len(labels)} labels")
    return numpy.frombuffer(pixels, numpy.uint8).reshape(shape, order="F" if fortran else "C"), labels


def _read_archive(path: str, splits: dict[str, list[str]]) -> Arrays:
    """Members are read in memory. None is written to disk."""
    batches, total = {}, 0
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive):
            name = pathlib.PurePosixPath(member.name)
            total += member.size
            if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
                raise ValueError(f"its member {member.name!r} is a link, or leads out of the folder")
            if total > _MAX_BYTES or count >= _MAX_MEMBERS:
                raise ValueError(f"it declares more than {_MAX_BYTES} bytes or {_MAX_MEMBERS} members")
            if any(name.name in names for names in splits.values()) and (file := archive.extractfile(member)):
                batches[name.name] = _parse_batch(file.read())
    return {
        f"{split}_{field}": numpy.concatenate([batches[name][which] for name in names])
        for split, names in splits.items()
        for which, field in enumerate("xy")
    }


def _get(name: str, withlabel: bool, ndim: int, scale: float, dtype: Any) -> Any:
    require_choice(f"get_{name.replace('-', '')}", "ndim", ndim, (1, 3))

    def make() -> Arrays:
        path = download(_URL.format(name), _MD5[name])
        try:
            return _read_archive(path, _BATCHES[name])
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(f"{path} is not a sound {name} archive: {error!r}. Delete it, and try again.") from error

    arrays = cached_arrays(cache_path("cifar", f"{name}.npz"), make)
    shape = (-1, 3072) if ndim == 1 else (-1, 3, 32, 32)
    return tuple(
        image_dataset(
            arrays[f"{split}_x"].reshape(shape), arrays[f"{split}_y"] if withlabel else None, scale, dtype, "i4"
        )
        for split in ("train", "test")
    )


def get_cifar10(withlabel: bool = True, ndim: int = 3, scale: float = 1.0, dtype: Any = None) -> Any:
    """CIFAR-10's training and test sets, of (image, int32 label) or of images alone, downloaded on first use.

    Pixels run from 0 to `scale`. An image has shape (3, 32, 32), or (3072,) for `ndim=1`.
    """
    return _get("cifar-10", withlabel, ndim, scale, dtype)


def get_cifar100(withlabel: bool = True, ndim: int = 3, scale: float = 1.0, dtype: Any = None) -> Any:
    """CIFAR-100 with its 100 fine labels, as in `get_cifar10`."""
    return _get("cifar-100", withlabel, ndim, scale, dtype)
