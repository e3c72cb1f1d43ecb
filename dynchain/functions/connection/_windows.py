"""From the arguments of convolution, deconvolution and im2col to a checked `Window`."""

from collections.abc import Iterable
from typing import Any

from dynchain.utils._checks import as_integer, invalid
from dynchain.utils._dtypes import Shape
from dynchain.utils._geometry import Window, get_conv_outsize, get_deconv_outsize, per_axis


def _steps(name: str, ndim: int, ksize: Shape, stride: Any, pad: Any, dilate: Any) -> tuple[Shape, Shape, Shape]:
    if 0 in ksize:
        raise invalid(name, "a window of at least one cell", ksize=ksize)
    return (
        per_axis(name, "stride", stride, ndim, 1),
        per_axis(name, "pad", pad, ndim, 0),
        per_axis(name, "dilate", dilate, ndim, 1),
    )


def window_over(name: str, size: Shape, ksize: Shape, stride: Any, pad: Any, dilate: Any, cover_all: bool) -> Window:
    """The window that slides over an image of `size`."""
    stride, pad, dilate = _steps(name, len(size), ksize, stride, pad, dilate)
    axes = zip(size, ksize, stride, pad, dilate)
    out_size = tuple(get_conv_outsize(n, k, s, p, cover_all, d) for n, k, s, p, d in axes)
    if min(out_size, default=1) < 1:
        raise invalid(name, "an image that the window fits into", size=size, ksize=ksize, pad=pad, dilate=dilate)
    return Window(size, out_size, ksize, stride, pad, dilate)


def window_onto(name: str, size: Shape, ksize: Shape, stride: Any, pad: Any, dilate: Any, outsize: Any) -> Window:
    """The window that makes `size` from an image of `outsize`, in which None stands for the smallest that does."""
    stride, pad, dilate = _steps(name, len(size), ksize, stride, pad, dilate)
    wanted = tuple(outsize) if isinstance(outsize, Iterable) else (outsize,) * len(size)
    if len(wanted) != len(size):
        raise invalid(name, f"outsize with one length for each of {len(size)} axes", outsize=outsize)
    in_size = []
    for given, n, k, s, p, d in zip(wanted, size, ksize, stride, pad, dilate):
        usual = get_deconv_outsize(n, k, s, p, d=d)
        in_size.append(usual if given is None else as_integer(name, "outsize", given))
        if abs(in_size[-1] - usual) >= s:
            raise invalid(name, f"outsize from {usual - s + 1} to {usual + s - 1} on an axis of {n}", outsize=outsize)
    if min(*in_size, *size, 1, 1) < 1:
        raise invalid(name, "an input and an output of at least one cell", size=size, outsize=tuple(in_size))
    return Window(tuple(in_size), size, ksize, stride, pad, dilate)
