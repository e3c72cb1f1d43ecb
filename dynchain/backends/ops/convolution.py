"""Convolution's routes, and the array work around them."""

import functools

import numpy

from dynchain.backends import array_ops
from dynchain.backends.array_ops import rearranged
from dynchain.backends.cpu.convolution import NumPyConvolution
from dynchain.backends.cuda.ops.convolution import depthwise
from dynchain.backends.cuda.ops.convolution.general import KernelConvolution, has_direct_kernels
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import is_eager, routes_as_a_graph
from dynchain.backends.layout import channels_last, empty, image_order
from dynchain.backends.ops.routes import Routes
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.backends.specs.tensor_core import should_use_cudnn_tensor_core
from dynchain.configuration import config
from dynchain.utils._dtypes import Array, Shape
from dynchain.utils._geometry import Window

_OWN = NumPyConvolution(), KernelConvolution()
ROUTES = Routes(*_OWN, "convolution_declines")
_COLUMN_ROUTES = Routes(*_OWN)


def reason_to_avoid_cudnn(x: Array, W_shape: Shape, spec: ConvolutionSpec) -> str | None:
    """For a grouped layer. cuDNN's ready-made depthwise kernels at best match dynchain's tiled ones."""
    may_choose = config.use_cudnn == "auto" and (config.autocast is not None or routes_as_a_graph())
    is_tuned = x.itemsize == 2 or (x.itemsize == 4 and depthwise.suits(spec.window))
    is_slow = is_tuned and has_direct_kernels(W_shape[0], W_shape[1] * spec.groups, spec)
    return depthwise.REFUSAL if may_choose and is_slow else None


def suits_eager_layers(x: Array, W: Array) -> bool:
    """For a convolution whose W `autocast` lowers: whether a layer that goes by address may run it."""
    return on_gpu(x) and is_eager() and runtime.is_contiguous(W) and not runtime.pointer(x) & 15


def can_use_tensor_cores(x: Array) -> bool:
    """For cuDNN: whether the settings allow tensor cores, and the GPU has some for x's dtype."""
    return should_use_cudnn_tensor_core(x.dtype) and x.itemsize < 8 and _compute_capability(runtime.device_id()) >= 70


@functools.cache
def _compute_capability(device_id: int) -> int:
    return int(runtime.using_device(device_id).compute_capability)


def lowered_filters(W: Array, dtype: numpy.dtype) -> Array:
    """W rounded to half precision, and on a GPU already in the layout that tensor cores read."""
    return W if W.dtype == dtype else rearranged(W, dtype, channels_last(W.ndim) if on_gpu(W) else None)


def im2col(x: Array, window: Window) -> Array:
    """The windows of x as (batch, channels, *ksize, *out_size). Channels-last makes a window's cells neighbours."""
    shape, ndim = (*x.shape[:2], *window.ksize, *window.out_size), window.ndim
    order = image_order(x) and (0, *range(2 + ndim, 2 + 2 * ndim), *range(1, 2 + ndim))
    if not x.size:
        return array_ops.zeros(x, shape, x.dtype, order)
    columns = empty(x, shape, x.dtype, order)
    _COLUMN_ROUTES.choose(x).im2col(x, columns[:, None], window)
    return columns


def col2im(columns: Array, window: Window, order: tuple[int, ...] | None = None) -> Array:
    """The transpose of `im2col`: an image, with its axes in `order`, whose cells sum their entries in `columns`."""
    x = empty(columns, (*columns.shape[:2], *window.in_size), columns.dtype, order)
    if x.size:
        _COLUMN_ROUTES.choose(columns).col2im(columns[:, None], x, window)
    return x
