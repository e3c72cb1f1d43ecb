"""Filters on few channels, as in a network's first layer, restated so that tensor cores suit them.

The cells of a small filter become channels, or else those of each of its rows. That leaves a filter one cell wide, and
gives the very same products.
"""

import functools
import math

from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, by_value, is_eager, load
from dynchain.backends.layout import empty
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._dtypes import Array, Shape
from dynchain.utils._geometry import Window

_LAST = (0, 2, 3, 1)
_MIN_WINDOWS = {False: 1 << 20, True: 1 << 14}
"""Outside a compiled step and inside one, where the extra launches cost the host nothing."""
_MOST_CHANNELS = 64


def folded_spec(x: Array, spec: ConvolutionSpec) -> ConvolutionSpec | None:
    """The convolution of the folded arrays, or None if it would be no faster."""
    if x.shape[1] >= 8 or x.itemsize != 2 or spec.groups > 1 or x.ndim != 4:
        return None
    window = spec.window
    rows, columns = _taken(x.shape[1], window.ksize)
    least = 16 if rows < window.ksize[0] else x.shape[1]
    if not least < x.shape[1] * rows * columns <= _MOST_CHANNELS:
        return None
    fits = len(x) * max(window.in_size[0], window.out_size[0]) * window.out_size[1] < 2**24
    pays = len(x) * math.prod(window.out_size) >= _MIN_WINDOWS[not is_eager()]
    if not (fits and pays and max(map(abs, x.strides[1:])) * max(x.shape[1:]) < 2**31):
        return None
    return spec._replace(window=_windows(x.shape[1], window)[1])


def _taken(channels: int, ksize: Shape) -> Shape:
    """The rows and columns of a filter that become channels."""
    return ksize if channels * math.prod(ksize) <= _MOST_CHANNELS else (1, ksize[1])


@functools.lru_cache(256)
def _windows(channels: int, window: Window) -> tuple[Window, Window]:
    """The window that folds, and the one that is left to convolve with."""
    pairs = []
    for axis, taken in zip(zip(*window), _taken(channels, window.ksize)):
        size, out, taps, *_ = axis
        pairs.append((axis, (out, out, 1, 1, 0, 1)) if taken == taps else ((size, size, 1, 1, 0, 1), axis))
    folding, left = (Window(*zip(*axes)) for axes in zip(*pairs))
    return folding, left


def folded_image(x: Array, window: Window) -> Array:
    (batch, channels, *_), (folding, _) = x.shape, _windows(x.shape[1], window)
    (rows, columns), cells = folding.ksize, channels * math.prod(folding.ksize)
    y = empty(x, (batch, 16 if cells <= 16 else blocks(cells, 32) * 32, *folding.out_size), x.dtype, _LAST)
    windows, steps = y.size // y.shape[1], [step // x.itemsize for step in x.strides]
    axes = [n for size, out, _, *rest, step in zip(*folding, steps[2:]) for n in (size, out, *rest, step)]
    module = load("layers/fold_windows.cu", T=x.dtype, CHANNELS=channels, ROWS=rows, COLUMNS=columns, FOLDED=y.shape[1])
    module.fold_windows(blocks(windows), THREADS, x, y, by_value([windows, *steps[:2], *axes]))
    return y


def folded_filters(W: Array) -> Array:
    return folded_image(W, Window(W.shape[2:], (1, 1), W.shape[2:], (1, 1), (0, 0), (1, 1)))


def unfolded_filters(folded: Array, channels: int, ksize: Shape) -> Array:
    """A view of channels-last folded filters in their original shape."""
    cells = folded.transpose(_LAST)[:, :, 0, : channels * math.prod(_taken(channels, ksize))]
    return cells.reshape(len(cells), *ksize, channels).transpose(0, 3, 1, 2)
