"""Wide filters on few channels, as in a network's first layer, restated so that tensor cores suit them.

The cells of a filter's row become channels. That leaves a filter one cell wide, and gives the very same products.
"""

import functools
import math

from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, by_value, load
from dynchain.backends.ir.recorder import scope
from dynchain.backends.layout import empty
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._dtypes import Array
from dynchain.utils._geometry import Window

_LAST = (0, 2, 3, 1)
_MIN_WINDOWS = {False: 1 << 20, True: 1 << 14}
"""Outside a compiled step and inside one, where the extra launches cost the host nothing."""


def folded_spec(x: Array, spec: ConvolutionSpec) -> ConvolutionSpec | None:
    """The convolution of the folded arrays, or None if it would be no faster."""
    if x.shape[1] >= 8 or x.itemsize != 2 or spec.groups > 1 or x.ndim != 4:
        return None
    window = spec.window
    if not 16 < x.shape[1] * window.ksize[1] <= 64 or len(x) * window.in_size[0] * window.out_size[1] >= 2**24:
        return None
    pays = len(x) * math.prod(window.out_size) >= _MIN_WINDOWS[scope.in_compiled_step]
    return _folded(spec) if pays and max(map(abs, x.strides[1:])) * max(x.shape[1:]) < 2**31 else None


@functools.lru_cache(256)
def _folded(spec: ConvolutionSpec) -> ConvolutionSpec:
    width = spec.window.out_size[1]
    return spec._replace(
        window=Window(*[(rows, new) for (rows, _), new in zip(spec.window, (width, width, 1, 1, 0, 1))])
    )


def _fold(x: Array, taps: int, out_width: int, stride: int, pad: int, dilate: int) -> Array:
    batch, channels, height, width = x.shape
    y = empty(x, (batch, blocks(taps * channels, 32) * 32, height, out_width), x.dtype, _LAST)
    threads = y.nbytes // 16
    geometry = by_value([threads, height, width, out_width, stride, pad, dilate, *[s // x.itemsize for s in x.strides]])
    module = load("layers/fold_rows.cu", T=x.dtype, CHANNELS=channels, TAPS=taps, FOLDED=y.shape[1])
    module.fold_rows(blocks(threads), THREADS, x, y, geometry)
    return y


def folded_image(x: Array, window: Window) -> Array:
    return _fold(x, window.ksize[1], window.out_size[1], window.stride[1], window.pad[1], window.dilate[1])


def folded_filters(W: Array) -> Array:
    return _fold(W, W.shape[3], 1, 1, 0, 1)


def unfolded_filters(folded: Array, channels: int, taps: int) -> Array:
    """A view of channels-last folded filters in their original shape."""
    cells = folded.transpose(_LAST)[:, :, 0, : taps * channels]
    return cells.reshape(*cells.shape[:2], taps, channels).transpose(0, 3, 1, 2)
