"""Generates the kernel of a matrix product together with the group that uses it. `tile_product.cuh` multiplies."""

import math
import struct
from collections.abc import Callable
from typing import Any

from dynchain.backends.cuda.codegen import fused, slots
from dynchain.backends.cuda.codegen.addressing import FULL, indented
from dynchain.backends.cuda.codegen.fused import Generated, Value, Writer
from dynchain.backends.cuda.codegen.reduction import combined_in
from dynchain.backends.cuda.codegen.tiling import Tiling, Unfit
from dynchain.backends.cuda.runtime import hopper
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.hopper import BOX
from dynchain.backends.cuda.runtime.kernel import blocks, c_type
from dynchain.backends.ir.program import FusedMatmul, Group, Matmul
from dynchain.backends.ir.views import CACHE_BYTES, View
from dynchain.utils._dtypes import Shape, is_half

_ROWS, _VECTOR, _MULTIPLYING_THREADS = 128, 8, 256
_PROLOGUE_VECTOR, _MOST_SOURCES, _MOST_ROW_OPERANDS = 4, 2, 8
_SHARED_BYTES = 208 << 10
"""For the tile and the operands. A block's other 19 KiB are left to barriers and column sums."""
_SUMS_BYTES = 16 << 10
_HELD_BYTES, _PREFETCHED_BYTES = 128, 48 << 10
"""What a thread loads in one turn; and how far ahead a block sends for operands, where memory sets the pace."""
_OPERATIONS_PER_BYTE = 200
_JOB_COST = 0.25
"""In tiles: loading what the columns have in common, and combining their sums."""
_LONGEST_RUN, _LONGEST_RUN_OF_MANY = 64, 4
"""With long runs all of b is in use at once, so it has to be small."""

_HEADER = """using H = {type};
constexpr int WIDTH = {width}, PIECES = {pieces}, STAGES = {stages}, THREADS = {threads}, SOURCES = {sources};
constexpr bool A_ALONG_K = {a:d}, B_ALONG_K = {b:d}, HAS_BIAS = {has_bias:d}, HAS_PROLOGUE = {has_prologue:d};
#define WGMMA(d, a, b, adds) asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{adds}, 0; {instruction}; }}" \\
    : {sums} : "l"(a), "l"(b), "r"(adds))
#include "tile_product.cuh"
"""
_KERNEL = """struct Arguments {{ Matrices matrices; Job job; {prologue}}};
KERNEL __launch_bounds__(ALL_THREADS, 1) {name}(const __grid_constant__ Arguments all) {{
    auto finish = [&](Tile product, int chunk, int tile) {{ work(all.job, product, chunk, tile); }};
    tile_product(all.matrices, [&](int column, auto run) {{ {begin} }}, finish);
}}
"""


def as_stored(matrix: View, inner: int) -> tuple[bool, int, int, int]:
    """Whether it is dense along its `inner` axis; and its width, height and step as it lies."""
    dense = matrix.strides.index(1)
    return dense == inner, matrix.shape[dense], matrix.shape[1 - dense], matrix.strides[1 - dense]


def suits(product: Matmul) -> bool:
    a, b, result, bias = product.a, product.b, product.result, product.bias
    if product.accumulates or not is_half(a.dtype) or result.dtype != a.dtype or result.strides[1:] != (1,):
        return False
    for view in (a, b):
        if len(view.shape) != 2 or min(view.strides) != 1 or max(view.strides) % 8 or view.start % 16:
            return False
    return max(*a.shape, *b.shape) < 1 << 30 and (bias is None or (bias.start % 4 == 0 and bias.strides == (1,)))


def tiling_for(product: Matmul, group: Group, across: Shape, down: Shape, pieces: int) -> Tiling:
    """`across` are the axes of a piece's columns, and `down` those of its rows. Raises `Unfit`."""
    columns, rows = (math.prod(group.shape[axis] for axis in axes) for axes in (across, down))
    if pieces not in (1, 2, 4) or not across or group.shape[across[-1]] % _VECTOR:
        raise Unfit("the product's columns do not suit tiles")
    # A narrower tile loads more for each of its products, but leaves registers for twice the threads to finish it.
    widest = max(128 if _waits_for_memory(product, group) else 256, pieces * BOX)
    widths = [width for width in (256, 128, 64) if pieces * BOX <= width <= widest]
    width = min(widths, key=lambda width: blocks(columns, width // pieces) * (width + BOX)) // pieces
    threads, lanes = 128 if width * pieces == 256 else 256, width // _VECTOR
    # Each of these has shared memory of its own in `rows_reduce`.
    kinds = {(x.name, combined_in(x.source.dtype, x.result.dtype)) for x in group.reductions if x.axes == set(down)}
    if threads * _VECTOR * sum(dtype.itemsize for _, dtype in kinds) > _SUMS_BYTES:
        raise Unfit("the reductions down its columns have no room beside the tile")
    loaded = _VECTOR * (2 * pieces + sum(view.dtype.itemsize for view in _large_operands(group)))
    deep = min(1 << max(_HELD_BYTES // loaded, 1).bit_length() - 1, _ROWS * lanes // threads)
    tiles, pairs = blocks(columns, width), runtime.multiprocessors() // 2
    runs = range(1, 1 + (_LONGEST_RUN if product.b.nbytes < CACHE_BYTES // 4 else _LONGEST_RUN_OF_MANY))
    run = min(runs, key=lambda run: blocks(tiles * blocks(rows, 2 * run * _ROWS), pairs) * (run + _JOB_COST))
    chunks = 2 * blocks(rows, 2 * run * _ROWS)
    return Tiling(across, down, (), _VECTOR, 1, deep, lanes, threads // lanes, tiles, chunks, streams=True)


def _large_operands(group: Group) -> list[View]:
    return [view for view in group.reads if view.size == group.size]


def _waits_for_memory(product: Matmul, group: Group) -> bool:
    return _OPERATIONS_PER_BYTE * sum(view.nbytes for view in group.reads + group.writes) > product.operations


def _stages(instruction: FusedMatmul) -> int:
    width = instruction.group.tiling.lanes * _VECTOR * len(instruction.pieces)
    return (_SHARED_BYTES - 2 * _ROWS * width) // (2 * BOX * (_ROWS * len(_sources(instruction)) + width))


def _sources(instruction: FusedMatmul) -> list[View]:
    """What is fetched for a."""
    return _large_operands(instruction.prologue) if instruction.prologue else [instruction.product.a]


def require_room(instruction: Any) -> None:
    """For its prologue. Raises `Unfit`."""
    slots.require_local(instruction.prologue)
    sources, a = _sources(instruction), instruction.product.a
    if instruction.group.tiling.tiles > 1:
        raise Unfit("several blocks would make each cell")
    if (
        instruction.prologue.writes != (a,)
        or not 0 < len(sources) <= _MOST_SOURCES
        or any(view.dtype != a.dtype for view in sources)
    ):
        raise Unfit("its arrays cannot take the place of a")
    if _stages(instruction) < 2 or len(instruction.prologue.reads) - len(sources) > _MOST_ROW_OPERANDS:
        raise Unfit("its operands have no room")


def _prologue(instruction: FusedMatmul) -> tuple[str, fused.Job]:
    if not instruction.prologue:
        return "", lambda address: b""
    slot = slots.opening(instruction.prologue, _sources(instruction), instruction.product.a)
    source, job = slots.source_of(slot, _PROLOGUE_VECTOR)
    return f"namespace of_prologue {{\n{source}}}\n", job


class _EpilogueWriter(Writer):
    """Its threads are few, so each loads a turn's operands during the turn before."""

    wait = ()

    def __init__(self, instruction: FusedMatmul) -> None:
        super().__init__(instruction.group, instruction.group.tiling)
        self.pieces, self.turns = instruction.pieces, _ROWS // (self.tiling.rows * self.tiling.deep)
        self.run = blocks(self._size(self.tiling.down), self.tiling.chunks * _ROWS)
        self.prefetched = _large_operands(self.group) * _waits_for_memory(instruction.product, self.group)
        self.taking: list[str] = []
        self.fetching: list[str] = []

    def _place_thread(self) -> list[str]:
        sizes = f"constexpr int lanes = {self.tiling.lanes}, rows = {self.tiling.rows}, TURNS = {self.turns};"
        turns = self._integer("turns", self.run * self.turns)
        return [sizes, f"int lane = threadIdx.x % lanes, row = threadIdx.x / lanes, turns = {turns};"]

    def _step(self) -> str:
        return "chunk * turns + turn"

    def _load(self, view: View) -> Value:
        if view in self.pieces:
            name, vector = next(self.names), f"{self.pieces.index(view)} * lanes + lane"
            cells = f"product.cells + cell_at((turn % TURNS * DEEP + j) * rows + row, {vector})"
            self.loads += [f"PackBits<H, VEC> {name}[DEEP];", f"EACH(j, DEEP) fetch({name}[j], {cells});"]
        elif view.size == self.group.size and self._is_packed(view, self.tiling.across[-1], _VECTOR):
            name, kind = next(self.names), f"Pack<PackBits<{c_type(view.dtype)}, VEC>, DEEP>"
            self.before_the_loop.append(f"{kind} next_{name};")
            self.taking.append(f"{kind} {name} = next_{name};")
            self.fetching.append(f"EACH(j, DEEP) EACH(k, WIDE) fetch(next_{name}[j], {self._address(view)});")
        else:
            return super()._load(view)
        return Value(f"Acc<{c_type(view.dtype)}>({name}[{{j}}].pack[{{i}}])", FULL)

    def _store_function(self, view: View) -> str:
        return "product.stream" if view.nbytes > CACHE_BYTES and view.dtype.itemsize > 1 else "store"

    def _going_round(self, going_down: list[str], inside: list[str]) -> list[str]:
        def ahead_by(turns: int, condition: str, lines: list[str]) -> list[str]:
            opening = f"if (int turn = now + {turns}; turn < turns && {condition}) {{"
            return [opening, *indented(going_down + lines), "}"] * bool(lines)

        cells = self.tiling.lanes * self.tiling.rows * self.tiling.deep * _VECTOR
        far = blocks(_PREFETCHED_BYTES, cells * sum(x.dtype.itemsize for x in self.prefetched) or _PREFETCHED_BYTES)
        prefetching = [f"EACH(j, DEEP) EACH(k, WIDE) product.prefetch({self._address(x)});" for x in self.prefetched]
        body = [*self.taking, *ahead_by(1, "turn >= 0", self.fetching), *ahead_by(far, "lane % 2 == 0", prefetching)]
        body += ["if (now < 0) continue;", "int turn = now;", "if (turn % TURNS == 0) product.wait();"]
        body += [*going_down, *inside, "if (turn % TURNS == TURNS - 1) product.release();"]
        return [f'_Pragma("unroll 1") for (int now = -{far}; now < turns; now++) {{', *indented(body), "}"]


def generate(instruction: FusedMatmul) -> Generated:
    product, tiling, pieces = instruction.product, instruction.group.tiling, len(instruction.pieces)
    writer, width, kind = _EpilogueWriter(instruction), tiling.lanes * _VECTOR * pieces, product.a.dtype
    (a_along_k, *a), (b_along_k, *b) = as_stored(product.a, 1), as_stored(product.b, 0)
    count, ptx_type = width // 2, "bf16" if kind.name == "bfloat16" else "f16"
    sums = ", ".join(f"%{i}" for i in range(count))
    operands = f"{{{sums}}}, %{count}, %{count + 1}, p, 1, 1, {not a_along_k:d}, {not b_along_k:d}"
    header = _HEADER.format(
        type=c_type(kind),
        width=width,
        pieces=pieces,
        stages=_stages(instruction),
        sources=len(_sources(instruction)),
        has_prologue=bool(instruction.prologue),
        threads=tiling.lanes * tiling.rows,
        a=a_along_k,
        b=b_along_k,
        has_bias=product.bias is not None,
        adds=count + 2,
        instruction=f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{ptx_type}.{ptx_type} {operands}",
        sums=", ".join(f'"+f"(d[{i}])' for i in range(count)),
    )
    (work, job), (prologue, prologue_job) = writer.work("Tile product, I chunk, I tile"), _prologue(instruction)
    name, down = fused.kernel_name(instruction.name), tiling.chunks // 2
    sizes = product.a.shape[1], product.b.shape[1] // pieces, writer.run, down, tiling.tiles

    def arguments(address: Callable[[View], int]) -> bytes:
        matrices = [(x, a) for x in [*_sources(instruction), *[product.a] * bool(prologue)]] + [(product.b, b)]
        maps = [hopper.tensor_map(address(x), sides[:2], sides[2:]) for x, sides in matrices]
        rest = struct.pack("Q5q16x", address(product.bias) if product.bias else 0, *sizes)
        return b"".join([*maps, rest, job(address), prologue_job(address)])

    member, begin = (
        ("of_prologue::Job prologue; ", "of_prologue::work(all.prologue, column, 0, run);") if prologue else ("", "")
    )
    source = header + prologue + work + _KERNEL.format(name=name, prologue=member, begin=begin)
    grid, threads = 2 * min(down * tiling.tiles, runtime.multiprocessors() // 2), tiling.lanes * tiling.rows
    return Generated(name, source, grid, threads + _MULTIPLYING_THREADS, arguments, _SHARED_BYTES + 2048)
