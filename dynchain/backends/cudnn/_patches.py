"""Windows that tile an image of few channels, as in a patch embedding, restated as a 1x1 convolution.

The cells of each window become channels. cuDNN takes ten times as long over the original.
"""

import functools
import math

from dynchain.backends.array_ops import dense, reshape
from dynchain.backends.cuda.runtime.kernel import is_eager
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._dtypes import Array
from dynchain.utils._geometry import Window

_LEAST_CELLS = {False: 1 << 22, True: 1 << 16}
"""Outside a compiled step and inside one, where the copy costs the host nothing."""


def pointwise_spec(x: Array, spec: ConvolutionSpec) -> ConvolutionSpec | None:
    """The convolution of `patches_of(x)`, or None if there is none or it would be no faster."""
    if x.shape[1] % 8 == 0 or x.itemsize != 2 or x.size < _LEAST_CELLS[not is_eager()]:
        return None
    return _pointwise(spec, x.shape[1])


@functools.lru_cache(256)
def _pointwise(spec: ConvolutionSpec, channels: int) -> ConvolutionSpec | None:
    window, ones = spec.window, (1,) * spec.window.ndim
    tiles = window.stride == window.ksize and window.dilate == ones and not any(window.pad)
    if not tiles or spec.groups > 1 or channels * math.prod(window.ksize) % 8:
        return None
    return spec._replace(window=Window(window.out_size, window.out_size, ones, ones, (0,) * window.ndim, ones))


def patches_of(x: Array, window: Window) -> Array:
    """Channels-last, with each window's cells in the order of a filter's."""
    sides, ndim = list(zip(window.out_size, window.ksize)), window.ndim
    covered = x[(..., *[slice(count * size) for count, size in sides])]
    split = reshape(covered, (*x.shape[:2], *[n for side in sides for n in side]))
    rows = dense(split.transpose(0, *range(2, 2 + 2 * ndim, 2), *range(1, 2 + 2 * ndim, 2)))
    return rows.reshape(len(x), *window.out_size, -1).transpose(0, ndim + 1, *range(1, ndim + 1))


def flattened(W: Array) -> Array:
    return dense(W).reshape(len(W), -1, *[1] * (W.ndim - 2))
