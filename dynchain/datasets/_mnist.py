"""MNIST, Fashion-MNIST and Kuzushiji-MNIST."""

import functools
import os
from typing import Any, NamedTuple

import numpy

from dynchain.dataset._download import download
from dynchain.datasets._cache import Arrays, cache_path, cached_arrays, image_dataset
from dynchain.datasets._idx import FILES, find_idx, read_idx_pair
from dynchain.utils._checks import require_choice


class _Source(NamedTuple):
    folder: str
    url: str
    md5: dict[str, tuple[str, str]]
    mirrors: tuple[str, ...] = ()
    installed: str | None = None


_SOURCES = {
    "get_mnist": _Source(
        "mnist",
        "http://yann.lecun.com/exdb/mnist/",
        {
            "train": ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432"),
            "test": ("9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"),
        },
        mirrors=("https://ossci-datasets.s3.amazonaws.com/mnist/",),
    ),
    "get_fashion_mnist": _Source(
        "fashion-mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train": ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe"),
            "test": ("bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310"),
        },
        installed="/usr/share/datasets/fashion-mnist",
    ),
    "get_kuzushiji_mnist": _Source(
        "kuzushiji_mnist",
        "http://codh.rois.ac.jp/kmnist/dataset/kmnist/",
        {
            "train": ("bdb82020997e1d708af4cf47b453dcf7", "e144d726b3acfaa3e44228e80efcd344"),
            "test": ("5c965bf0a639b31b8f53240b1b52f4d7", "7320c461ea6c1c855c0b718fb2a4b134"),
        },
    ),
}


def _read(paths: Any) -> Arrays:
    images, labels = read_idx_pair(*paths)
    return {"x": images.reshape(len(images), -1), "y": labels}


def _download(source: _Source, split: str) -> Arrays:
    return _read(
        [
            download(f"{source.url}{name}.gz", md5, [f"{mirror}{name}.gz" for mirror in source.mirrors])
            for name, md5 in zip(FILES[split], source.md5[split])
        ]
    )


def _arrays(source: _Source, split: str) -> Arrays:
    path = cache_path(source.folder, f"{split}.npz")
    if not os.path.exists(path):
        for folder in filter(None, (os.path.dirname(path), source.installed)):
            if all(paths := [find_idx(folder, name) for name in FILES[split]]):
                return _read(paths)
    return cached_arrays(path, functools.partial(_download, source, split))


def _get(name: str, withlabel: bool, ndim: int, scale: float, dtype: Any, label_dtype: Any, rgb: bool) -> Any:
    require_choice(name, "ndim", ndim, (1, 2, 3))
    datasets = []
    for split in FILES:
        arrays = _arrays(_SOURCES[name], split)
        pixels = arrays["x"].reshape(-1, *{1: (784,), 2: (28, 28), 3: (1, 28, 28)}[ndim])
        if rgb and ndim == 3:
            pixels = pixels.repeat(3, axis=1)
        datasets.append(image_dataset(pixels, arrays["y"] if withlabel else None, scale, dtype, label_dtype))
    return tuple(datasets)


def get_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: Any = None,
    label_dtype: Any = numpy.int32,
    rgb_format: bool = False,
) -> Any:
    """MNIST's training and test sets, of (image, label) or of images alone. They are downloaded on first use.

    Pixels run from 0 to `scale`. An image has shape (784,), (28, 28) or (1, 28, 28) for `ndim` 1, 2 or 3, and
    `rgb_format` makes the last (3, 28, 28).
    """
    return _get("get_mnist", withlabel, ndim, scale, dtype, label_dtype, rgb_format)


def get_fashion_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: Any = None,
    label_dtype: Any = numpy.int32,
    rgb_format: bool = False,
) -> Any:
    """Fashion-MNIST, as in `get_mnist`. Debian's package dataset-fashion-mnist saves the download."""
    return _get("get_fashion_mnist", withlabel, ndim, scale, dtype, label_dtype, rgb_format)


def get_kuzushiji_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: Any = None,
    label_dtype: Any = numpy.int32,
    rgb_format: bool = False,
) -> Any:
    """Kuzushiji-MNIST, as in `get_mnist`."""
    return _get("get_kuzushiji_mnist", withlabel, ndim, scale, dtype, label_dtype, rgb_format)


def get_fashion_mnist_labels() -> list[str]:
    """The names of Fashion-MNIST's ten classes."""
    return ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def get_kuzushiji_mnist_labels() -> list[tuple[str, str]]:
    """Kuzushiji-MNIST's ten classes, each as (Latin spelling, hiragana)."""
    return list(zip(("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"), "おきすつなはまやれを"))
