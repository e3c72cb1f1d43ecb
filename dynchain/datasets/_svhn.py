"""The Street View House Numbers."""

import functools
from typing import Any

import numpy

from dynchain.dataset._download import download
from dynchain.datasets._cache import Arrays, cache_path, cached_arrays, image_dataset
from dynchain.utils._optional import require

_URL = "http://ufldl.stanford.edu/housenumbers/{}_32x32.mat"
_MD5 = {
    "train": "e26dedcc434d2e4c54c9b2d4a06d8373",
    "test": "eb5a983be6a315427106f1b164d9cef3",
    "extra": "a93ce644f1a588dc4d68dda5feec44a7",
}


def _download(split: str) -> Arrays:
    matlab = require("scipy.io", "scipy", "get_svhn")
    contents = matlab.loadmat(download(_URL.format(split), _MD5[split]), appendmat=False, variable_names=("X", "y"))
    return {"x": contents["X"].astype(numpy.uint8), "y": contents["y"].astype(numpy.uint8)}


def get_svhn(
    withlabel: bool = True,
    scale: float = 1.0,
    dtype: Any = None,
    label_dtype: Any = numpy.int32,
    add_extra: bool = False,
) -> Any:
    """SVHN's training and test sets, and with `add_extra` the extra set, downloaded on first use.

    Images have shape (3, 32, 32), with pixels from 0 to `scale`. A label is the digit, 0 to 9.
    """
    datasets = []
    for split in ("train", "test", "extra")[: 3 if add_extra else 2]:
        arrays = cached_arrays(cache_path("svhn", f"{split}.npz"), functools.partial(_download, split))
        labels = arrays["y"].ravel() % 10 if withlabel else None
        datasets.append(image_dataset(arrays["x"].transpose(3, 2, 0, 1), labels, scale, dtype, label_dtype))
    return tuple(datasets)
