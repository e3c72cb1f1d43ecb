from dynchain.links.connection._convolution import (
    Convolution1D,
    Convolution2D,
    Convolution3D,
    ConvolutionND,
    DepthwiseConvolution2D,
    DilatedConvolution2D,
)
from dynchain.links.connection._deconvolution import Deconvolution1D, Deconvolution2D, Deconvolution3D, DeconvolutionND
from dynchain.links.connection._linear import Linear

__all__ = [
    "Convolution1D",
    "Convolution2D",
    "Convolution3D",
    "ConvolutionND",
    "Deconvolution1D",
    "Deconvolution2D",
    "Deconvolution3D",
    "DeconvolutionND",
    "DepthwiseConvolution2D",
    "DilatedConvolution2D",
    "Linear",
]
