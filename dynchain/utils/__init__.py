"""Small helpers for arrays, shapes and type checks."""

from dynchain.utils import argument, type_check
from dynchain.utils._geometry import get_conv_outsize, get_deconv_outsize
from dynchain.utils._helpers import (
    experimental,
    force_array,
    force_type,
    nondeterministic,
    size_of_shape,
    sum_to,
    tempdir,
)

__all__ = [
    "argument",
    "experimental",
    "force_array",
    "force_type",
    "get_conv_outsize",
    "get_deconv_outsize",
    "nondeterministic",
    "size_of_shape",
    "sum_to",
    "tempdir",
    "type_check",
]
