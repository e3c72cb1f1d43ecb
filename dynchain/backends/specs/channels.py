"""Where the channels of an array lie in memory, for the normalizations that have parameters for each channel."""

import functools
import math
from typing import NamedTuple

from dynchain.backends.layout import dense_order, dense_strides
from dynchain.utils._dtypes import Array, Shape

ChannelAxis = int | Shape
"""The axis that the parameters run along, or several of them in ascending order."""
MAX_GROUP = 256
"""The most channels that may share their statistics."""


class ChannelView(NamedTuple):
    """An array that is dense in `order`, and so has `strides`, is a C array (samples, outer, channels, inner).

    Statistics are taken over `outer` and `inner`.
    """

    order: Shape
    strides: Shape
    sizes: tuple[int, int, int, int]


def channel_view(x: Array, channel_axis: ChannelAxis, per_sample: bool) -> ChannelView:
    """The view to work in: that of `x` itself where possible. With `per_sample`, axis 0 counts the samples."""
    return view_of_channels(x.shape, x.strides, x.itemsize, channel_axis, per_sample)


@functools.lru_cache(4096)
def view_of_channels(
    shape: Shape, strides: Shape, itemsize: int, channel_axis: ChannelAxis, per_sample: bool
) -> ChannelView:
    """`channel_view` of a description."""
    kept = channel_axis if isinstance(channel_axis, tuple) else (channel_axis,)
    channel_axes = [axis for axis in kept if shape[axis] > 1]
    sample_axes = [0] if per_sample and shape[0] > 1 else []
    plain = tuple(range(len(shape)))
    kept_last = (*[axis for axis in plain if axis not in kept], *kept)
    for order in (dense_order(shape, strides, itemsize) or plain, plain, kept_last):
        axes = [axis for axis in order if shape[axis] > 1]
        start = axes.index(channel_axes[0]) if channel_axes else len(sample_axes)
        stop = start + len(channel_axes)
        if axes[start:stop] == channel_axes and axes[: len(sample_axes)] == sample_axes:
            break
    runs = sample_axes, axes[len(sample_axes) : start], channel_axes, axes[stop:]
    samples, outer, channels, inner = (math.prod([shape[axis] for axis in run]) for run in runs)
    return ChannelView(order, dense_strides(shape, order, itemsize), (samples, outer, channels, inner))
