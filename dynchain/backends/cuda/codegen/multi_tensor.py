"""Applies one formula to many dense arrays in a single launch, in place or to sum its results, as optimizers need."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends.cuda.codegen.scalar_source import device_function
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    THREADS,
    Kernel,
    addressing,
    by_value,
    c_type,
    generated,
    prefers_general_kernels,
)
from dynchain.backends.ir.expression import Dtypes, ScalarFunction
from dynchain.backends.ir.recorder import note_numbers, scope
from dynchain.utils._dtypes import Array, Shape

# The table of addresses travels as a kernel argument, of at most 4 KiB, so that no copy to the device is needed.
_TABLE_CELLS = 480
_VECTORS_PER_THREAD, _SUMMED_VECTORS_PER_THREAD = 2, 8
_dtype_of, _shape_of, _size_of = map(operator.attrgetter, ("dtype", "shape", "size"))

_TEMPLATE = """{function}
constexpr int VEC = {width}, PER_BLOCK = {per_block};
struct Entry {{ Index first_block, size; void* arrays[{arrays}]; }};
struct Table {{ Entry entries[{capacity}]; }};

KERNEL {name}_many({parameters}int count, const Table table) {{
    int low = 0;
    for (int high = count; high - low > 1;) {{
        int middle = (low + high) / 2;
        if (table.entries[middle].first_block <= blockIdx.x) low = middle; else high = middle;
    }}
    Index start = (blockIdx.x - table.entries[low].first_block) * PER_BLOCK, size = table.entries[low].size;
    {opening}
    if (start + PER_BLOCK <= size && ({addresses}) % 16 == 0) {{
        UNROLL for (int round = 0; round < {rounds}; round++) {{
            Index at = start + (round * {threads} + threadIdx.x) * VEC;
            {vector_step}
        }}
    }} else {{
        _Pragma("unroll 1")
        for (Index at = start + threadIdx.x; at < start + PER_BLOCK && at < size; at += {threads}) {{
            {scalar_step}
        }}
    }}{closing}
}}
"""


def update(
    program: ScalarFunction, groups: Sequence[Sequence[Array]], scalars: Sequence[Any], writes: tuple[int, ...]
) -> list[Sequence[Array]]:
    """Update the groups whose arrays are all C-contiguous and of one shape, and return the others.

    Those whose first arrays share memory are returned too, since they would race within one launch.
    """
    if prefers_general_kernels():
        return list(groups)
    # Each pass over a column runs in C, which matters with hundreds of parameters.
    columns = list(zip(*groups))
    if shared := _overlapping(columns[0]):
        apart = [group for i, group in enumerate(groups) if i not in shared]
        return (update(program, apart, scalars, writes) if apart else []) + [groups[i] for i in sorted(shared)]
    shapes, dtypes = [*map(_shape_of, columns[0])], tuple(map(_dtype_of, groups[0]))
    if all(_is_uniform(column, shapes, dtype) for column, dtype in zip(columns, dtypes)):
        _launch(program, columns, dtypes, scalars, writes)
        return []
    by_dtypes: dict[tuple[numpy.dtype, ...], list[Sequence[Array]]] = {}
    others: list[Sequence[Array]] = []
    for group, shape in zip(groups, shapes):
        fits = all(array.shape == shape and runtime.is_contiguous(array) for array in group)
        (by_dtypes.setdefault(tuple(map(_dtype_of, group)), []) if fits else others).append(group)
    for dtypes, alike in by_dtypes.items():
        _launch(program, list(zip(*alike)), dtypes, scalars, writes)
    return others


def _overlapping(arrays: Sequence[Array]) -> set[int]:
    """The numbers of the C-contiguous ones that share memory with another such."""
    found, last, end = set[int](), 0, 0
    if [x for x in arrays if x.base is not None]:
        for start, i in sorted([(runtime.pointer(x), i) for i, x in enumerate(arrays) if runtime.is_contiguous(x)]):
            if start < end:
                found |= {last, i}
            if (stop := start + arrays[i].nbytes) > end:
                last, end = i, stop
    return found


def _is_uniform(column: Sequence[Array], shapes: list[Shape], dtype: numpy.dtype) -> bool:
    is_alike = [*map(_shape_of, column)] == shapes and [*map(_dtype_of, column)] == [dtype] * len(column)
    return is_alike and all(map(runtime.is_contiguous, column))


def _launch(
    program: ScalarFunction,
    columns: list[tuple[Array, ...]],
    dtypes: Dtypes,
    scalars: Sequence[Any],
    writes: tuple[int, ...],
) -> None:
    scalar_dtypes = tuple([None if isinstance(x, (int, float, numpy.generic)) else x.dtype for x in scalars])
    kernel, capacity, per_block = _kernel(program, dtypes, scalar_dtypes, writes)
    for start in range(0, len(columns[0]), capacity):
        parts = [column[start : start + capacity] for column in columns]
        grid, table = _table(parts, capacity, per_block, writes)
        note_numbers(program.name, scalars)
        kernel(grid, THREADS, *scalars, len(parts[0]), table)


def partial_sums(program: ScalarFunction, pairs: Sequence[tuple[Array, float]], dtype: numpy.dtype) -> Array:
    """Rows that add up to the sums of the results of `program(x, number)` over all pairs. No x has gaps."""
    alike: dict[tuple[numpy.dtype, float], list[Array]] = {}
    for x, number in pairs:
        alike.setdefault((x.dtype, number), []).append(x)
    launches, width = [], 0
    for (own, number), arrays in alike.items():
        kernel, capacity, per_block = _kernel(program, (own,), (None,), (), dtype)
        note_numbers(program.name, (number,))
        for start in range(0, len(arrays), capacity):
            grid, table = _table([part := arrays[start : start + capacity]], capacity, per_block, ())
            launches.append((kernel, grid, number, width, len(part), table))
            width += grid
    sums = runtime.empty((len(program.results), width), dtype)
    for kernel, grid, number, first, count, table in launches:
        kernel(grid, THREADS, number, sums, first, width, count, table)
    return sums


def _table(
    columns: Sequence[Sequence[Array]], capacity: int, per_block: int, writes: tuple[int, ...]
) -> tuple[int, bytes]:
    """The number of blocks, and the argument that shows them their arrays."""
    sizes = [*map(_size_of, columns[0])]
    firsts = [*itertools.accumulate([-(-size // per_block) for size in sizes], initial=0)]
    entries = zip(firsts, sizes, *[map(runtime.pointer, column) for column in columns])
    table = by_value([*itertools.chain.from_iterable(entries)], capacity * (len(columns) + 2))
    if scope.in_compiled_step:
        table = addressing(table, [x for column in columns for x in column], [x for k in writes for x in columns[k]])
    return firsts[-1], table


@functools.lru_cache(256)
def _kernel(
    program: ScalarFunction,
    dtypes: tuple[numpy.dtype, ...],
    scalar_dtypes: Dtypes,
    writes: tuple[int, ...],
    summed_in: numpy.dtype | None = None,
) -> tuple[Kernel, int, int]:
    """With `summed_in`, each block stores its sum of each result."""
    results = [dtypes[k] for k in writes] if summed_in is None else [summed_in] * len(program.results)
    summed = () if summed_in is None else program.all_results
    width = 16 // max(dtype.itemsize for dtype in dtypes)
    rounds = _SUMMED_VECTORS_PER_THREAD if summed else _VECTORS_PER_THREAD
    per_block = THREADS * width * rounds
    capacity = _TABLE_CELLS // (len(dtypes) + 2)
    arrays = range(len(dtypes))
    arguments = [f"v{k}[i]" for k in arrays]
    arguments += [f"number{k}" if dtype is None else f"*number{k}" for k, dtype in enumerate(scalar_dtypes)]
    arguments += [f"y{j}[i]" for j in range(len(results))]

    def step(count: int) -> str:
        lines = [f"auto v{k} = load<{count}>(a{k} + at);" for k in arrays]
        lines += [f"Pack<Acc<{c_type(dtype)}>, {count}> y{j};" for j, dtype in enumerate(results)]
        lines.append(f"UNROLL for (int i = 0; i < {count}; i++) compute({', '.join(arguments)});")
        lines += [f"store(a{k} + at, y{j});" for j, k in enumerate(writes)]
        lines += [f"UNROLL for (int i = 0; i < {count}; i++) sum{j} += y{j}[i];" for j in summed]
        return "\n            ".join(lines)

    parameters = [f"T number{k}" if d is None else f"const {c_type(d)}* number{k}" for k, d in enumerate(scalar_dtypes)]
    parameters += ["T* sums", "Index first", "Index width"] * bool(summed)
    opening = [f"auto a{k} = static_cast<{c_type(dtypes[k])}*>(table.entries[low].arrays[{k}]);" for k in arrays]
    closing = [f"sum{j} = lanes_reduce(sum{j}, {THREADS}, Sum());" for j in summed]
    closing += [f"if (threadIdx.x == 0) sums[{j} * width + first + blockIdx.x] = sum{j};" for j in summed]
    source = _TEMPLATE.format(
        function='#include "block.cuh"\n' * bool(summed)
        + device_function(program, dtypes + scalar_dtypes, (*results,)),
        name=program.name,
        width=width,
        per_block=per_block,
        rounds=rounds,
        threads=THREADS,
        arrays=len(dtypes),
        capacity=capacity,
        parameters="".join(f"{each}, " for each in parameters),
        opening="\n    ".join(opening + [f"T sum{j} = 0;" for j in summed]),
        closing="".join(f"\n    {line}" for line in closing),
        addresses=" | ".join(f"Index(a{k})" for k in arrays),
        vector_step=step(width),
        scalar_step=step(1),
    )
    return getattr(generated(source), f"{program.name}_many"), capacity, per_block
