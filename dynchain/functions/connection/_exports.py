from dynchain.functions.connection._convolution import (
    convolution_1d,
    convolution_3d,
    convolution_nd,
    deconvolution_1d,
    deconvolution_2d,
    deconvolution_3d,
    deconvolution_nd,
)
from dynchain.functions.connection._im2col import col2im, im2col
from dynchain.functions.connection._linear import linear
from dynchain.functions.connection.convolution_2d import (
    convolution_2d,
    depthwise_convolution_2d,
    dilated_convolution_2d,
)

__all__ = [
    "col2im",
    "convolution_1d",
    "convolution_2d",
    "convolution_3d",
    "convolution_nd",
    "deconvolution_1d",
    "deconvolution_2d",
    "deconvolution_3d",
    "deconvolution_nd",
    "depthwise_convolution_2d",
    "dilated_convolution_2d",
    "im2col",
    "linear",
]
