"""All steps of a recurrent layer on a small batch in one launch. See `recurrent_steps.cuh`.

With a few dozen rows a step is all latency, and a library's product takes two launches of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import zeros
from dynchain.backends.cuda.codegen.scalar_source import device_function
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, addressing, blocks, by_value, c_type, generated
from dynchain.backends.ir.expression import ScalarFunction
from dynchain.configuration import config
from dynchain.utils._dtypes import Array, accumulator, float32

_MAX_BATCH, _MAX_WEIGHT_BYTES = 48, 24 << 20  # Beyond these, rereading from the cache costs more than the launches.
_MOST_STEPS, _COLUMNS, _LONG_ROW_BYTES, _NO_ROWS = 128, 8, 6 << 10, slice(0, 0)

_TEMPLATE = """{function}
using W = {weights};
constexpr int WARPS = {warps}, BANDS = {bands}, HELD = {held}, GATES = {gates}, ARRAYS = {count}, MOST_STEPS = {steps};
constexpr bool HOLDS_ALL = {holds_all:d};
#include "recurrent_steps.cuh"

struct Cell {{
    float {operands};
    __device__ __forceinline__ Cell(const Place& place) {{
        {loads}
    }}
    __device__ __forceinline__ float finish(const Place& place, const float (&products)[GATES]) {{
        {joining}
        float {results};
        compute({operands}, {results});
        {stores}
        return {first_result};
    }}
}};

KERNEL __launch_bounds__(THREADS, 1) {name}_steps(const __grid_constant__ Job job) {{ run_steps<Cell>(job); }}
"""


class Operand(NamedTuple):
    array: Array
    is_packed: bool


class _Blocks(NamedTuple):
    """Each has `bands` of 16 rows of weights, and keeps `held` turns of them in shared memory."""

    warps: int
    bands: int
    held: int
    gates: int
    holds_all: bool = False

    @property
    def units(self) -> int:
        return 16 * self.bands // self.gates

    @property
    def turn_bytes(self) -> int:
        return 16 * self.bands * self.warps * 64


def suits(batch: int, weights: int, x: Array) -> bool:
    """Whether these kernels are the faster way to multiply rows like those of `x` by that many weights."""
    if not on_gpu(x) or not (x.itemsize == 2 or (x.itemsize == 4 and config.allow_tf32)):
        return False
    if runtime.compute_capability() < 80:  # Without their matrix instructions, cuBLASLt is the faster.
        return False
    return 0 < batch <= _MAX_BATCH and 0 < weights * x.itemsize <= _MAX_WEIGHT_BYTES


def is_aligned(x: Array) -> bool:
    return not (runtime.pointer(x) | x.strides[0] | x.shape[1] * x.itemsize) & 15


@functools.lru_cache(64)
def _blocks_on(resident: int, shared_bytes: int, hidden: int, gates: int, row_bytes: int) -> _Blocks:
    """The smallest of which the card has room for three to a unit, unless larger ones could not hold their weights."""

    def having(bands: int) -> _Blocks:
        warps = 16 if bands == 1 and row_bytes > _LONG_ROW_BYTES else 8
        room = shared_bytes - warps * _COLUMNS * (16 * bands + 4) * 4
        held = room // _Blocks(warps, bands, 0, gates).turn_bytes
        return _Blocks(warps, bands, held, gates, held * warps * 64 >= row_bytes)

    chosen = having(1)
    for larger in map(having, (2, 4)):
        count = blocks(hidden, chosen.units) * (3 if larger.holds_all else 1)
        chosen = larger if count > resident and larger.units * _COLUMNS <= 32 * larger.warps else chosen
    return chosen if blocks(hidden, chosen.units) <= resident else chosen._replace(held=0, holds_all=False)


def _blocks_for(hidden: int, gates: int, row_bytes: int) -> _Blocks:
    return _blocks_on(runtime.cooperating_blocks(), runtime.shared_bytes(), hidden, gates, row_bytes)


@functools.lru_cache(64)
def _kernel(
    program: ScalarFunction,
    dtypes: tuple[numpy.dtype, ...],
    weights: numpy.dtype,
    joining: str,
    each: _Blocks,
    steps: int,
) -> Kernel:
    """`joining` is the code that brings `products` into the operands v0, v1, ..."""
    count, names = len(program.operands), [f"v{k}" for k in range(len(dtypes))]
    cells = [f"place.in<{c_type(dtype)}>({k})" for k, dtype in enumerate(dtypes)]
    source = _TEMPLATE.format(
        **each._asdict(),
        function=device_function(program, dtypes[:count], dtypes[count:]),
        name=program.name,
        weights=c_type(weights),
        count=len(dtypes),
        steps=steps,
        operands=", ".join(names[:count]),
        results=", ".join(names[count:]),
        loads="\n        ".join(f"v{k} = place.steps ? float({cells[k]}) : 0;" for k in range(count)),
        joining=joining.format(*cells),
        stores="\n        ".join(f"{cells[k]} = v{k};" for k in range(count, len(dtypes))),
        first_result=names[count],
    )
    return getattr(generated(source, max(each.held, 1) * each.turn_bytes, is_cooperative=True), f"{program.name}_steps")


def _launch(
    program: ScalarFunction,
    joining: str,
    weights: Array,
    gates: int,
    xs: Sequence[Array],
    operands: Sequence[Operand],
    steps: Sequence[slice],
) -> None:
    """`xs` are the two states that take turns at being multiplied, or else one packed array."""
    arrays, hidden, length = [x for x, _ in operands], len(weights) // gates, weights.shape[1]
    each, resident = _blocks_for(hidden, gates, length * weights.itemsize), runtime.cooperating_blocks()
    kernel = _kernel(program, tuple([x.dtype for x in arrays]), weights.dtype, joining, each, _MOST_STEPS)
    across = min(blocks(hidden, each.units), resident)
    grid = across, min(blocks(max([rows.stop - rows.start for rows in steps]), _COLUMNS), resident // across)
    sizes = xs[0].strides[0] // weights.itemsize, length, hidden
    table = [n for x, is_packed in operands for n in (runtime.pointer(x), x.strides[0] // x.itemsize, is_packed)]
    # A state is written even where it is only an operand, by steps that its sequence has no part in.
    written = [*xs, *arrays[len(program.operands) :], *[x for x, is_packed in operands if not is_packed]]
    runs = [0, *[rows.start | rows.stop - rows.start << 32 for rows in steps]]
    for first in range(0, len(steps), _MOST_STEPS):
        arrivals, own = zeros(weights, (1,), float32), runs[first : first + _MOST_STEPS + 1]
        turns = [*map(runtime.pointer, xs[::-1] if first % 2 else xs), 0][:2]
        cells = [runtime.pointer(weights), *turns, runtime.pointer(arrivals), *sizes, len(own) - 1, *table]
        job = by_value(cells + own, len(cells) + _MOST_STEPS + 1)
        kernel(grid, 32 * each.warps, addressing(job, [weights, *arrays], [arrivals, *written]))


def forward(cell: Any, weights: Array, both_h: Array, operands: Sequence[Operand], steps: Sequence[slice]) -> None:
    """Run `cell.forward`, whose operands and results are given, over the steps.

    Other blocks still read the old h while the new one is written, so `both_h` has two copies that take turns.
    """
    if steps:
        _launch(cell.forward, _joining(cell), weights, cell.slots - cell.shift, list(both_h), operands, steps)


def _joining(cell: Any) -> str:
    return " ".join(f"v{slot} += products[{slot - cell.shift}];" for slot in range(cell.shift, cell.slots))


def backward(
    cell: Any, transposed: Array, gradient: Array, operands: Sequence[Operand], steps: Sequence[slice]
) -> None:
    """Run `cell.backward` over the steps. Its second operand, h's gradient, takes each step's `gradient @ weights`."""
    _launch(cell.backward, _joining_back(cell), transposed, 1, [gradient], operands, [*steps, _NO_ROWS])


def _joining_back(cell: Any) -> str:
    carried = "(place.steps ? v1 : {1}) + " * cell.carries_h
    return f"if (place.has_product) v1 = {carried}products[0]; if (!place.steps) return {{1}} = v1;"


def start_building(cell: Any, hidden: int, length: int, narrow: numpy.dtype) -> None:
    """Both kernels, for a layer in the dtype `narrow` whose states have rows of `length`."""
    wide, gates = accumulator(narrow), cell.slots - cell.shift
    slots, states, gstates = (wide,) * cell.slots, (narrow, wide)[: cell.states], (wide,) * cell.states
    kept = *slots, narrow, *[wide] * (cell.kept - cell.slots - 1)
    of_forward = *slots, *states, narrow, *states, *kept
    of_backward = narrow, *gstates, *kept, *[narrow] * cell.slots, *gstates[not cell.carries_h :]
    for program, dtypes, joining, each in (
        (cell.forward, of_forward, _joining(cell), _blocks_for(hidden, gates, length * narrow.itemsize)),
        (cell.backward, of_backward, _joining_back(cell), _blocks_for(hidden, 1, gates * hidden * narrow.itemsize)),
    ):
        _kernel(program, dtypes, narrow, joining, each, _MOST_STEPS).start_building()
