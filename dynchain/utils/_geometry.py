"""Shape arithmetic of sliding windows, shared by convolution and pooling."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from dynchain.utils._checks import as_integer
from dynchain.utils._dtypes import Shape


def get_conv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """Windows of size `k`, stride `s` and dilation `d` in `size` cells padded by `p`; `cover_all` rounds up."""
    room = size + 2 * p - ((k - 1) * d + 1)
    return (room + (s - 1 if cover_all else 0)) // s + 1


def get_deconv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """The smallest input from which `get_conv_outsize` makes `size` windows."""
    return s * (size - 1) + (k - 1) * d + 1 - 2 * p - (s - 1 if cover_all else 0)


def per_axis(operation: str, name: str, value: Any, ndim: int, minimum: int) -> Shape:
    """One integer, or one for each of `ndim` axes, as a tuple."""
    values = tuple(value) if isinstance(value, Iterable) else (value,) * ndim
    if len(values) != ndim:
        raise ValueError(f"{operation}: {name} must have one value for each of {ndim} axes, got {value!r}")
    values = tuple(as_integer(operation, name, v) for v in values)
    if min(values, default=minimum) < minimum:
        raise ValueError(f"{operation}: {name} must be at least {minimum}, got {value!r}")
    return values


class Window(NamedTuple):
    """A window sliding over the spatial axes. Cell k of window o is input cell `o * stride - pad + k * dilate`."""

    in_size: Shape
    out_size: Shape
    ksize: Shape
    stride: Shape
    pad: Shape
    dilate: Shape

    @property
    def ndim(self) -> int:
        return len(self.ksize)

    @property
    def whole_out_size(self) -> Shape:
        """How many windows lie wholly inside the padded input. `cover_all` can make `out_size` larger."""
        axes = zip(self.in_size, self.ksize, self.stride, self.pad, self.dilate)
        return tuple(get_conv_outsize(size, k, s, p, d=d) for size, k, s, p, d in axes)
