"""What the built-in datasets share: their arrays in the cache, and the scaling of pixels."""

import os
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.configuration import get_dtype
from dynchain.dataset._download import cache_or_load_file, get_dataset_directory
from dynchain.datasets._combinators import TupleDataset
from dynchain.utils._dtypes import is_floating

Arrays = dict[str, numpy.ndarray]


def cache_path(dataset: str, filename: str) -> str:
    return os.path.join(get_dataset_directory(f"pfnet/chainer/{dataset}", create_directory=False), filename)


def cached_arrays(path: str, make: Callable[[], Arrays]) -> Arrays:
    """The arrays of the .npz file `path`, which is first written from `make()` if it does not exist."""

    def create(temporary: str) -> Arrays:
        arrays: Any = make()
        numpy.savez_compressed(temporary, **arrays)
        return arrays

    def load(path: str) -> Arrays:
        try:
            with numpy.load(path, allow_pickle=False) as file:
                return dict(file)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it, and it will be made again.") from None

    return cache_or_load_file(path, create, load)


def image_dataset(pixels: numpy.ndarray, labels: Any, scale: float, dtype: Any, label_dtype: Any) -> Any:
    """Bytes scaled so that 255 becomes `scale`: an array, or a `TupleDataset` if there are labels."""
    images = pixels.astype(get_dtype(dtype), order="C")
    if scale != 255:
        if not is_floating(images.dtype):
            raise TypeError(f"images of dtype {images.dtype} need scale=255, got {scale}")
        images *= scale / 255.0
    return images if labels is None else TupleDataset(images, labels.astype(label_dtype))
