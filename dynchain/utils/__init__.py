"""Small helpers for arrays, shapes and type checks."""

from dynchain.utils._geometry import get_conv_outsize, get_deconv_outsize

__all__ = ["get_conv_outsize", "get_deconv_outsize"]
