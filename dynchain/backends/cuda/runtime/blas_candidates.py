"""Which of cuBLASLt's algorithms a product may take: not all that it proposes, and some that it does not.

On Hopper it mostly proposes kernels whose two warpgroups share a tile. In others they take turns, each with a tile of
its own. Those come in many sizes, so that one nearly always fills the card's last wave, and they take less power.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load
from dynchain.utils._dtypes import Array

_MOST_ADDED, _MOST_TRIED, _SHARING_KEPT = 7, 40, 2
_WIDTHS = {64: range(128, 257, 16), 128: range(64, 177, 8), 192: range(56, 113, 8)}
"""A tile's side that wgmma takes 64 at a time, and the other sides for which a warpgroup has registers."""
_MOST_SPLITS, _INNER_STEP, _LEAST_INNER_STEP, _DIGESTING_BLOCKS = 16, 64, 32, 256
# The bits of the library's custom option. Should they come to mean something else, only speed is lost.
_COLUMNS_BY_64, _OTHER_ORDER, _SHARES_A_TILE = 1, 2, 4
_CLUSTERS = {(2, 1): 0, (1, 2): _OTHER_ORDER, (1, 1): _OTHER_ORDER}
"""Blocks across and down, and the order of tiles that is faster with them."""
# Fitted to timings on an H200.
_CELLS_PER_SECOND, _LOADING, _PAIRED_LOADING, _SPLIT_SECONDS, _SECONDS_PER_PART = 3.5e12, 22, 21, 3e-6, 1e-12


class Form(NamedTuple):
    """`tile` and `cluster` are (across, down), which is how the library sees the transposed product."""

    tile: tuple[int, int]
    cluster: tuple[int, int]
    option: int
    splits: int


def loses_terms(inner: int, splits: int) -> bool:
    """The library rounds a part's length down, and then up to whole steps. If it is whole already, the rest is left out
    of the sum, with no error. It proposes such splits itself.
    """
    return splits > 1 and inner % splits > 0 and inner // splits % _LEAST_INNER_STEP == 0


def sound(library: Any, proposed: numpy.ndarray, inner: int) -> numpy.ndarray:
    return proposed[
        [i for i, x in enumerate(proposed[:, None]) if not loses_terms(inner, _read(library, x, "SPLITK_NUM"))]
    ]


@functools.lru_cache(256)
def likely_forms(rows: int, inner: int, columns: int, multiprocessors: int) -> list[Form]:
    """By estimated time: whole waves of tiles, what each tile loads, and adding up the parts of a split product."""
    seconds = {}
    tiles = [(side, width) for side, widths in _WIDTHS.items() for width in widths]
    for tile, flag, (cluster, order) in itertools.product(tiles, (_COLUMNS_BY_64, 0), _CLUSTERS.items()):
        width, height = tile if flag else tile[::-1]
        pair = cluster[0] * cluster[1]
        count = blocks(columns, width * cluster[0]) * blocks(rows, height * cluster[1]) * pair
        cells = width * height + (_PAIRED_LOADING if pair > 1 else _LOADING) * (width + height)
        for splits in {1, min(max(multiprocessors // count, 1), _MOST_SPLITS)}:
            part = blocks(inner, splits * _INNER_STEP) * _INNER_STEP
            if loses_terms(inner, splits) or (splits - 1) * part >= inner:
                continue
            multiplying = blocks(count * splits, multiprocessors) * cells * inner / splits / _CELLS_PER_SECOND
            adding = (splits > 1) * (_SPLIT_SECONDS + _SECONDS_PER_PART * splits * rows * columns)
            seconds[Form((width, height), cluster, flag | order, splits)] = multiplying + adding
    return sorted(seconds, key=seconds.__getitem__)[:_MOST_TRIED]


def widened(
    library: Any, proposed: numpy.ndarray, forms: list[Form], is_accepted: Callable[[numpy.ndarray], bool]
) -> tuple[numpy.ndarray, int]:
    """The candidates, with first those that take turns, which so win a tie; and where the library's own choice is.

    `is_accepted` has the library check one, and fill in its workspace.
    """
    own = list(proposed[:, None])
    if _read(library, own[0], "STAGES_ID") != library.MatmulStages.STAGES_64xAUTO:  # Another family of kernels.
        return proposed, 0
    for kernel in (_checking().draw_signs, _checking().digest):
        kernel.start_building()
    sharing = [each for each in own if _read(library, each, "CUSTOM_OPTION") & _SHARES_A_TILE]
    turning = [each for each in own if not _read(library, each, "CUSTOM_OPTION") & _SHARES_A_TILE]
    known = {each["algo"].tobytes() for each in own}
    changed = (_changed(library, own[0], form) for form in forms)
    added = (x for x in changed if x is not None and x["algo"].tobytes() not in known and is_accepted(x))
    turning[:0] = itertools.islice(added, _MOST_ADDED)
    candidates = turning + sharing[: _SHARING_KEPT if len(turning) >= _MOST_ADDED else None]
    return numpy.concatenate(candidates), next(i for i, each in enumerate(candidates) if each is own[0])


def _checking() -> Any:
    return load("arrays/trials.cu")


def with_signs(room: Array, dtype: numpy.dtype) -> Array:
    """These bytes, filled with +1 and -1 in a 16-bit `dtype`."""
    words, one = room.size // 8, numpy.ones((), dtype).view("u2").item()
    _checking().draw_signs(blocks(words), THREADS, room, words, one)
    return room


def digest(room: Array) -> int:
    total = runtime.xp.zeros(1, numpy.int64)
    _checking().digest(_DIGESTING_BLOCKS, THREADS, room, room.size // 8, _DIGESTING_BLOCKS * THREADS, total)
    return total.item()


def _read(library: Any, candidate: numpy.ndarray, name: str) -> int:
    value, written = ctypes.c_int32(), ctypes.c_size_t()
    room = ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)
    library.matmul_algo_config_get_attribute(candidate.ctypes.data, library.MatmulAlgoConfigAttribute[name], *room)
    return value.value


def _changed(library: Any, candidate: numpy.ndarray, form: Form) -> numpy.ndarray | None:
    if (tile := getattr(library.MatmulTile, "TILE_{}x{}".format(*form.tile), None)) is None:
        return None
    schemes, copy = library.ReductionScheme, candidate.copy()
    for name, value in {
        "TILE_ID": ctypes.c_uint32(tile),
        "CLUSTER_SHAPE_ID": ctypes.c_uint16(library.ClusterShape["SHAPE_{}x{}x1".format(*form.cluster)]),
        "CUSTOM_OPTION": ctypes.c_uint32(form.option),
        "SPLITK_NUM": ctypes.c_int32(form.splits),
        "REDUCTION_SCHEME": ctypes.c_uint32(schemes.COMPUTE_TYPE if form.splits > 1 else schemes.NONE),
    }.items():
        attribute = library.MatmulAlgoConfigAttribute[name]
        library.matmul_algo_config_set_attribute(
            copy.ctypes.data, attribute, ctypes.addressof(value), ctypes.sizeof(value)
        )
    return copy
