"""Datasets of image files, loose or in zip archives."""

import contextlib
import functools
import io
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from dynchain.configuration import get_dtype
from dynchain.dataset._interfaces import DatasetMixin
from dynchain.datasets._combinators import ConcatenatedDataset
from dynchain.datasets._shared_file import SharedFile
from dynchain.datasets._text import is_path, open_text, read_lines
from dynchain.utils._optional import require

_MAX_ZIPPED_IMAGE_BYTES = 1 << 30


def _read_image(source: Any, name: Any, dtype: numpy.dtype) -> numpy.ndarray:
    pillow = require("PIL.Image", "image", "Reading images")
    try:
        with pillow.open(source) as image:
            pixels = numpy.array(image, dtype)
    except Exception as error:  # Pillow's decoders raise several kinds.
        error.add_note(f"The image is {name}.")
        raise
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def _spelling(name: str, exists: Callable[[str], bool]) -> str:
    """`name` as it is stored: macOS spells accents in two code points, and Windows separates with backslashes."""
    if exists(name):
        return name
    others = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    return next(filter(exists, others), name)


def _read_file(root: Any, path: Any, dtype: numpy.dtype) -> numpy.ndarray:
    path = _spelling(os.fsdecode(os.path.join(root, path)), os.path.exists)
    return _read_image(path, path, dtype)


def _entries(path: Any) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(read_lines(file), 1):
            if line := line.strip().lstrip("\ufeff"):
                yield number, line


def _unquoted(path: str) -> str:
    return path[1:-1] if len(path) > 2 and path[0] == path[-1] == '"' else path


def _read_pairs(path: Any) -> list[tuple[str, int]]:
    pairs = []
    for number, line in _entries(path):
        *name, label = line.rsplit(None, 1)
        # "a.png 3 4" is two labels, and not a file called "a.png 3".
        if not name or not re.fullmatch(r"[-+]?[0-9]+", label) or re.search(r"\.\w+(\s+[-+]?[0-9.]+)+$", name[0]):
            raise ValueError(f"{path}, line {number}: expected a path, a space and an integer label, got {line!r}")
        pairs.append((_unquoted(name[0]), int(label)))
    return pairs


class ImageDataset(DatasetMixin):
    """Images as arrays of shape (channels, height, width), read from `paths` below `root` at each access.

    `paths` is a list, or a text file with a path on each line. Values and channels are the file's: 1 channel for grey,
    3 for RGB, 4 for RGBA, and 1 channel of palette indices for a palette image.
    """

    def __init__(self, paths: Any, root: Any = ".", dtype: Any = None) -> None:
        self._paths = [_unquoted(line) for _, line in _entries(paths)] if is_path(paths) else paths
        self._root, self._dtype = root, get_dtype(dtype)

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int) -> numpy.ndarray:
        return _read_file(self._root, self._paths[i], self._dtype)


class LabeledImageDataset(DatasetMixin):
    """Pairs of an image, as in `ImageDataset`, and a label of shape ().

    `pairs` is a list of (path, label), or a text file with a path, white space and an integer on each line.
    """

    def __init__(self, pairs: Any, root: Any = ".", dtype: Any = None, label_dtype: Any = numpy.int32) -> None:
        self._pairs = _read_pairs(pairs) if is_path(pairs) else pairs
        self._root, self._dtype, self._label_dtype = root, get_dtype(dtype), label_dtype

    def __len__(self) -> int:
        return len(self._pairs)

    def get_example(self, i: int) -> tuple[numpy.ndarray, numpy.ndarray]:
        path, label = self._pairs[i]
        return _read_file(self._root, path, self._dtype), numpy.array(label, self._label_dtype)


@contextlib.contextmanager
def _damage_in(where: str) -> Iterator[None]:
    """`zipfile` fails on a damaged archive with many kinds of error, none of which names the file."""
    try:
        yield
    except Exception as error:
        if getattr(error, "filename", None):
            raise
        raise zipfile.BadZipFile(f"cannot read {where}: {str(error) or type(error).__name__}") from error


class ZippedImageDataset(DatasetMixin):
    """The images in a zip archive, in its order, as in `ImageDataset`. Nothing is extracted to disk."""

    def __init__(self, zipfilename: Any, dtype: Any = None) -> None:
        self._zipfilename, self._dtype = zipfilename, get_dtype(dtype)
        source = os.path.abspath(zipfilename) if is_path(zipfilename) else zipfilename
        self._archive = SharedFile(functools.partial(zipfile.ZipFile, source))
        with _damage_in(str(zipfilename)), self._archive as archive:
            self._paths = [name for name in archive.namelist() if not _is_clutter(name)]

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i_or_filename: Any) -> numpy.ndarray:
        """The image at an index, or with a name in the archive."""
        name = os.fspath(i_or_filename) if is_path(i_or_filename) else self._paths[i_or_filename]
        with self._archive as archive:
            if (entry := archive.NameToInfo.get(_spelling(name, archive.NameToInfo.__contains__))) is None:
                raise KeyError(f"{self._zipfilename} has no member {name!r}")
            if entry.file_size > _MAX_ZIPPED_IMAGE_BYTES:
                raise ValueError(f"{name} in {self._zipfilename} declares {entry.file_size} bytes; the limit is 1 GiB")
            with _damage_in(f"{name} in {self._zipfilename}"), archive.open(entry) as member:
                data = member.read(entry.file_size)
        return _read_image(io.BytesIO(data), f"{name} in {self._zipfilename}", self._dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _is_clutter(name: str) -> bool:
    """Whether an entry is a folder, or something that a file manager added."""
    return name.startswith("__MACOSX/") or name.rpartition("/")[2] in ("", ".DS_Store", "Thumbs.db")


class MultiZippedImageDataset(ConcatenatedDataset):
    """The images of several zip archives, one archive after another."""

    def __init__(self, zipfilenames: Any, dtype: Any = None) -> None:
        super().__init__(*(ZippedImageDataset(name, dtype) for name in zipfilenames))


class LabeledZippedImageDataset(DatasetMixin):
    """`LabeledImageDataset` whose list, the file `labelfilename`, names images in a zip archive."""

    def __init__(self, zipfilename: Any, labelfilename: Any, dtype: Any = None, label_dtype: Any = numpy.int32) -> None:
        self._pairs, self._label_dtype = _read_pairs(labelfilename), label_dtype
        self._images = ZippedImageDataset(zipfilename, dtype)

    def __len__(self) -> int:
        return len(self._pairs)

    def get_example(self, i: int) -> tuple[numpy.ndarray, numpy.ndarray]:
        name, label = self._pairs[i]
        return self._images.get_example(name), numpy.array(label, self._label_dtype)
