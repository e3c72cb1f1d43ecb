"""Copying pieces to their places in one array. An eager step does it by address, as views cost more than launches."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen.elementwise import Description, evaluate_at
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.intake import Copier
from dynchain.backends.formulas import Formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import operand
from dynchain.utils._dtypes import Array

_PIECES_IN_A_LAUNCH, _WORTH_TRANSPOSING = 4, 1 << 18
_describe = operator.attrgetter("shape", "strides", "dtype")


class _Launch(NamedTuple):
    copies: Formula | Copier
    descriptions: tuple[Description, ...]
    """Those of the pieces, and then of their places."""
    pieces: tuple[int, ...]
    offsets: tuple[int, ...]


def put_pieces(target: Array, places: Sequence[Any], pieces: Sequence[Array]) -> None:
    if scope.in_compiled_step:
        filled = [i for i, piece in enumerate(pieces) if piece.size]
        array_ops.copy_many([target[places[i]] for i in filled], [pieces[i] for i in filled])
        return
    # Slices cannot be hashed before Python 3.12.
    parts = [part.indices(1 << 62) if type(part) is slice else part for place in places for part in place]
    launches = _launches_for(_describe(target), *map(_describe, pieces), *map(len, places), *parts)
    if not launches:
        launches[:] = _planned(target, places, pieces)
    start = (pointer := runtime.pointer)(target)
    for copying, descriptions, chosen, offsets in launches:
        sources, targets = map(pointer, map(pieces.__getitem__, chosen)), map(start.__add__, offsets)
        if isinstance(copying, Copier):
            copying([*targets], [*sources])
        else:
            evaluate_at(copying, descriptions, (*sources, *targets))


@functools.lru_cache(1024)
def _launches_for(*signature: Any) -> list[_Launch]:
    """A list for the first call to fill."""
    return []


def _planned(target: Array, places: Sequence[Any], pieces: Sequence[Array]) -> list[_Launch]:
    """Many runs of bytes share a launch, and so do pieces of one shape. A large one that is transposed is tiled."""
    views = {i: target[place] for i, place in enumerate(places) if pieces[i].size}
    shifts = [runtime.pointer(view) - runtime.pointer(target) for view in views.values()]
    if len(views) > _PIECES_IN_A_LAUNCH and all(_are_equal_runs(pieces[i], view) for i, view in views.items()):
        return [_Launch(Copier([view.nbytes for view in views.values()]), (), tuple(views), tuple(shifts))]
    groups: dict[Any, list[tuple[Description, Description, int, int]]] = {}
    for (i, view), offset in zip(views.items(), shifts):
        shares = view.size < _WORTH_TRANSPOSING or _fastest_axis(view) == _fastest_axis(pieces[i])
        groups.setdefault(view.shape if shares else i, []).append((_describe(pieces[i]), _describe(view), i, offset))
    launches = []
    for group in groups.values():
        for first in range(0, len(group), _PIECES_IN_A_LAUNCH):
            sources, targets, chosen, offsets = zip(*group[first : first + _PIECES_IN_A_LAUNCH])
            launches.append(_Launch(copies(len(chosen)), sources + targets, chosen, offsets))
    return launches


def _are_equal_runs(a: Array, b: Array) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and runtime.is_contiguous(a) and runtime.is_contiguous(b)


def _fastest_axis(x: Array) -> int:
    return min(range(x.ndim), key=lambda axis: (x.shape[axis] == 1, abs(x.strides[axis])))


@functools.cache
def copies(count: int) -> Formula:
    operands = tuple([operand(f"x{i}") for i in range(count)])
    return array_ops.COPY if count == 1 else Formula("copies", operands, operands)
