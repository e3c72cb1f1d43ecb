"""Generates the kernel of a small matrix product together with the group that uses it. See `small_product.cuh`."""

import itertools
import math
import struct
from collections.abc import Callable

from dynchain.backends.cuda.codegen import fused
from dynchain.backends.cuda.codegen.addressing import FULL
from dynchain.backends.cuda.codegen.epilogue import as_stored
from dynchain.backends.cuda.codegen.fused import Generated, Value, Writer
from dynchain.backends.cuda.codegen.reduction import combined_in
from dynchain.backends.cuda.codegen.tiling import Tiling, Unfit
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, c_type, ceil_power_of_two
from dynchain.backends.ir.program import FusedMatmul, Group, Matmul
from dynchain.backends.ir.views import View
from dynchain.utils._dtypes import Shape, float32, is_half

_SIDE, _WARPS, _STEP_BYTES, _STAGES_BYTES = 32, 8, 64, 96 << 10
_MOST_OPERATIONS, _LONGEST_ROW_BYTES = 1.2e9, 8 << 10
"""Beyond these, a library's larger tiles and split sums win."""
_HELD_CELLS, _SUMS_BYTES = 128, 16 << 10
"""What a lone block's thread may keep of the group's operands; and the shared memory that the product leaves."""
_THIN_ROWS, _THIN_COLUMNS = 2, 16
_SQUARES = (1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (2, 4), (4, 2), (1, 8)

_HEADER = """using H = {type};
constexpr int DOWN = {down}, ACROSS = {across}, PIECES = {pieces}, STAGES = {stages}, THREADS = {threads};
constexpr int RESIDENT = {resident};
constexpr bool ON_TENSOR_CORES = {on_tensor_cores:d};
constexpr bool A_ALONG_K = {0:d}, A_IS_ALIGNED = {1:d}, B_ALONG_K = {2:d}, B_IS_ALIGNED = {3:d};
#include "small_product.cuh"
"""
_KERNEL = """struct Arguments {{ Matrices matrices; Job job; }};
KERNEL __launch_bounds__(THREADS, RESIDENT) {name}(const Arguments all) {{
    work(all.job, all.matrices, blockIdx.x);
}}
"""


def suits(product: Matmul) -> bool:
    a, b, result = product.a, product.b, product.result
    if (
        not (is_half(a.dtype) or a.dtype == float32)
        or result.strides[1:] != (1,)
        or product.operations > _MOST_OPERATIONS
    ):
        return False
    if any(len(x.shape) != 2 or min(x.strides) != 1 or x.span[1] - x.offset >= 1 << 30 for x in (a, b)):
        return False
    return a.shape[1] * a.dtype.itemsize <= _LONGEST_ROW_BYTES and max(*a.strides, *b.strides) < 1 << 19


def _is_on_tensor_cores(product: Matmul) -> bool:
    allows_tf32, _ = product.settings or (False, False)
    return allows_tf32 or is_half(product.a.dtype)


def tiling_for(product: Matmul, group: Group, across: Shape, down: Shape, pieces: int) -> Tiling:
    """As `epilogue.tiling_for`."""
    columns, rows = (math.prod(group.shape[axis] for axis in axes) for axes in (across, down))
    if pieces > 4 or not across:
        raise Unfit("the product's columns do not suit tiles")
    vector, used = math.gcd(4, group.shape[across[-1]]), {view for member in group.members for view in member.reads}
    kinds = {(x.name, combined_in(x.source.dtype, x.result.dtype)) for x in group.reductions if x.axes == set(down)}
    if THREADS * vector * sum(dtype.itemsize for _, dtype in kinds) > _SUMS_BYTES:
        raise Unfit("the reductions down its columns have no room beside the tile")
    held = vector * (pieces + sum(view.size == group.size for view in group.reads))
    needs_whole_rows, able = any(each.result in used for each in group.reductions), []
    cuts = range(0, _SIDE // 2 + 1, 16 // product.a.dtype.itemsize)  # Lower tiles may give idle multiprocessors work.
    for (high, wide), cut in itertools.product(_SQUARES, cuts):
        height, width = high * _SIDE - cut, wide * _SIDE // ceil_power_of_two(pieces)
        deep = ceil_power_of_two(blocks(height, THREADS * vector // width))
        threads_down, tiles, chunks = height // deep, blocks(columns, width), blocks(rows, height)
        resident = _resident(tiles * chunks)
        if height % deep or (cut and resident > 1 and high * wide > 1) or (needs_whole_rows and tiles > 1):
            continue
        if deep == 1 or deep * held * resident <= _HELD_CELLS:
            able.append(Tiling(across, down, (), vector, 1, deep, width // vector, threads_down, tiles, chunks))
    if _is_thin(product) and pieces == 1:
        able.append(Tiling(across, down, (), vector, 1, 1, _THIN_COLUMNS // vector, _THIN_ROWS, 1, blocks(rows, 2)))
    if not able:
        raise Unfit("a row is too long for a tile")

    def cost(tiling: Tiling) -> float:
        """The cells that a multiprocessor loads, and as many again as a short product's for each block."""
        each = _lines(tiling, product, pieces) * product.a.shape[1] + 4 * _SIDE**2
        return blocks(tiling.tiles * tiling.chunks, runtime.multiprocessors()) * each

    return min(able, key=cost)


def _is_thin(product: Matmul) -> bool:
    along_k_and_aligned = *_layout(product.a, 1, 1)[:2], *_layout(product.b, 0, 1)[:2]
    return product.b.shape[1] <= _THIN_COLUMNS and all(along_k_and_aligned)


def _lines(tiling: Tiling, product: Matmul, pieces: int) -> int:
    """The rows of a and the columns of b that a block loads."""
    rows, columns = product.result.shape
    return min(tiling.rows * tiling.deep, rows) + min(tiling.lanes * tiling.vector * pieces, columns)


def _resident(grid: int) -> int:
    return 1 if grid <= runtime.multiprocessors() else 2


def _squares(tiling: Tiling, pieces: int) -> tuple[int, int]:
    width = tiling.lanes * tiling.vector * ceil_power_of_two(pieces)
    return blocks(tiling.rows * tiling.deep, _SIDE), blocks(width, _SIDE)


class _EndingWriter(Writer):
    """The group's own operands are on their way while the product is made."""

    wait = ()

    def __init__(self, instruction: FusedMatmul) -> None:
        super().__init__(instruction.group, instruction.group.tiling)
        self.pieces = instruction.pieces
        kind = "Thin" if self.tiling.rows * self.tiling.deep == _THIN_ROWS else "Small"
        self.before_the_loop.append(f"{kind}Product started(matrices, chunk, tile);")
        self.after_loading += ["Tile product = started.multiply();", "if (row >= rows) return;"]

    def _load(self, view: View) -> Value:
        if view not in self.pieces:
            return super()._load(view)
        name, column = next(self.names), f"{self.pieces.index(view)} * PIECE + lane * VEC"
        self.after_loading += [
            f"Pack<float, VEC> {name}[DEEP];",
            f"EACH(j, DEEP) {name}[j] = product.cells<VEC>(j * rows + row, {column});",
        ]
        return Value(name + "[{j}][{i}]", FULL)


def _layout(matrix: View, inner: int, pieces: int) -> tuple[bool, bool, int]:
    """Whether it is dense along its `inner` axis; whether all its runs are aligned and whole; and its step."""
    along_k, width, _, step = as_stored(matrix, inner)
    length = width if along_k else width // pieces
    return along_k, not ((step | length) * matrix.dtype.itemsize | matrix.start) % 16, step


def generate(instruction: FusedMatmul) -> Generated:
    product, tiling, pieces = instruction.product, instruction.group.tiling, len(instruction.pieces)
    (*a, a_step), (*b, b_step) = _layout(product.a, 1, 1), _layout(product.b, 0, pieces)
    (down, across), grid = _squares(tiling, pieces), tiling.tiles * tiling.chunks
    depth = _STEP_BYTES * _WARPS // (down * across)
    steps, stage = blocks(product.a.shape[1] * product.a.dtype.itemsize, depth), (down + across) * _SIDE * depth
    # With few lines to a stage, it takes more stages to keep enough loads in flight.
    is_sparse = _resident(grid) == 1 and _lines(tiling, product, pieces) <= _SIDE
    stages = _STAGES_BYTES * (1 + is_sparse) // stage
    header = _HEADER.format(
        *a,
        *b,
        type=c_type(product.a.dtype),
        down=down,
        across=across,
        pieces=pieces,
        stages=stages,
        resident=_resident(grid),
        threads=THREADS,
        on_tensor_cores=_is_on_tensor_cores(product),
    )
    work, job = _EndingWriter(instruction).work("const Matrices& matrices, I block")
    name = fused.kernel_name(instruction.name)
    sizes = *product.a.shape, product.b.shape[1] // pieces, tiling.rows * tiling.deep

    def arguments(address: Callable[[View], int]) -> bytes:
        return struct.pack("2Q6q", address(product.a), address(product.b), a_step, b_step, *sizes) + job(address)

    source = header + work + _KERNEL.format(name=name)
    return Generated(
        name, source, grid, THREADS, arguments, max(min(stages, steps) * stage, _WARPS * _SIDE * _SIDE * 4)
    )
