from dynchain.functions.array._axes import (
    depth2space,
    expand_dims,
    flatten,
    flip,
    fliplr,
    flipud,
    moveaxis,
    rollaxis,
    space2depth,
    squeeze,
    swapaxes,
)
from dynchain.functions.array._broadcast import broadcast, broadcast_to, sum_to
from dynchain.functions.array._get_item import get_item, scatter_add
from dynchain.functions.array._join import (
    concat,
    dstack,
    hstack,
    pad_sequence,
    separate,
    split_axis,
    stack,
    transpose_sequence,
    vstack,
)
from dynchain.functions.array._pad import pad
from dynchain.functions.array._repeat import repeat, tile
from dynchain.functions.array._take import one_hot, permutate, select_item
from dynchain.functions.array._views import cast, reshape, transpose
from dynchain.functions.array._where import where

__all__ = [
    "broadcast",
    "broadcast_to",
    "cast",
    "concat",
    "depth2space",
    "dstack",
    "expand_dims",
    "flatten",
    "flip",
    "fliplr",
    "flipud",
    "get_item",
    "hstack",
    "moveaxis",
    "one_hot",
    "pad",
    "pad_sequence",
    "permutate",
    "repeat",
    "reshape",
    "rollaxis",
    "scatter_add",
    "select_item",
    "separate",
    "space2depth",
    "split_axis",
    "squeeze",
    "stack",
    "sum_to",
    "swapaxes",
    "tile",
    "transpose",
    "transpose_sequence",
    "vstack",
    "where",
]
