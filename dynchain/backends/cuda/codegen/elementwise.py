"""Generates the kernel of a formula for operands of any strides, moving 16 bytes at a time wherever they allow."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.codegen import interpreter, transposition
from dynchain.backends.cuda.codegen.scalar_source import device_function
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    THREADS,
    Kernel,
    blocks,
    by_value,
    c_type,
    generated,
    prefers_few_forms,
)
from dynchain.backends.ir.expression import Dtypes, ScalarFunction, result_dtype
from dynchain.backends.ir.recorder import NUMBER_TYPES, note_numbers, scope
from dynchain.backends.layout import channels_last, dense_order, dense_strides
from dynchain.utils._dtypes import Array, Shape

Description = tuple[Shape, Shape, numpy.dtype]
"""An array's shape, strides and dtype."""

# How a thread reaches its neighbouring elements of one array.
VECTOR, SAME, STRIDED = "vector", "same", "strided"
_FEW_BLOCKS = 1024  # Up to here, a general kernel takes less time than the host does.
_SECONDS_PER_BLOCK = 2e-8  # Roughly what it loses beyond that.


class Loop(NamedTuple):
    """The iteration space after merging axes, slowest first, with each array's strides in elements."""

    sizes: Shape
    strides: tuple[Shape, ...]


class _Plan(NamedTuple):
    kernel: Any
    grid: int
    layout: bytes
    results: tuple[tuple[Shape, numpy.dtype, Shape | None], ...]
    """The shape, dtype and strides of each, with None for C order."""


def evaluate(program: ScalarFunction, operands: tuple[Any, ...], dtype: Any, out: tuple[Array, ...] | None) -> tuple:
    pointer, kind = runtime.pointer, type(operands[0] if out is None else out[0])
    descriptions: tuple[Description | None, ...] = ()
    args = []
    addresses = 0
    for x in operands if out is None else operands + out:
        if type(x) is kind or not isinstance(x, NUMBER_TYPES):
            descriptions += ((x.shape, x.strides, x.dtype),)
            x = pointer(x)
            addresses |= x
        else:
            descriptions += (None,)
        args.append(x)
    kernel, grid, layout, results = _plan(program, descriptions, dtype, not addresses & 15)
    if out is None:
        out, empty = (), runtime.empty
        for shape, made, strides in results:
            out += (y := empty(shape, made, None, strides),)
            args.append(pointer(y))
    if scope.in_compiled_step:
        note_numbers(program.name, operands)
        if scope.fusing is None:
            if _is_needed_once(kernel, grid):
                kernel, grid, layout, _ = _plan(program, descriptions, dtype, False, True)
            kernel(grid, THREADS, *operands, *out, layout)
        else:
            scope.fusing.map(program, operands, out)
    elif grid:
        args.append(layout)
        kernel.launch(grid, 1, THREADS, args)
    return out


def evaluate_arrays(
    program: ScalarFunction, arrays: tuple[Array, ...], numbers: tuple[Any, ...] = (), dtype: Any = None
) -> tuple[Array, ...]:
    """`evaluate` in half the time, for operands that are `arrays` and then `numbers`.

    Without numbers, the arrays may go on with those that take the results, and then only those are of use.
    """
    count, pointer = len(arrays), runtime.pointer
    addresses: tuple[int, ...]
    if count > 3 or scope.in_compiled_step:
        given = len(program.operands) - len(numbers)
        return evaluate(program, arrays[:given] + numbers, dtype, arrays[given:] or None)
    if count == 2:
        a, b = arrays
        addresses = p, q = pointer(a), pointer(b)
        plan = _flat(program, dtype, not (p | q) & 15, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
    elif count == 1:
        (a,) = arrays
        addresses = (p := pointer(a),)
        plan = _flat(program, dtype, not p & 15, a.shape, a.strides, a.dtype)
    else:
        a, b, c = arrays
        addresses = p, q, r = pointer(a), pointer(b), pointer(c)
        plan = _flat(
            program, dtype, not (p | q | r) & 15,
            a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype, c.shape, c.strides, c.dtype,
        )  # fmt: skip
    kernel, grid, layout, results = plan
    if len(results) == 1:
        y = runtime.empty(*results[0])
        out, arguments = (y,), addresses + numbers + (pointer(y), layout)
    else:
        out = tuple(itertools.starmap(runtime.empty, results))
        arguments = (*addresses, *numbers, *map(pointer, out), layout)
    if grid:
        kernel.launch(grid, 1, THREADS, arguments)
    return out


@functools.lru_cache(8192)
def _flat(program: ScalarFunction, dtype: Any, aligned: bool, *fields: Any) -> tuple[Any, int, bytes, list[Any]]:
    """`_plan`, from each array's shape, strides and dtype, with the arguments of `empty` for the results to make."""
    arrays: tuple[Any, ...] = tuple(zip(fields[::3], fields[1::3], fields[2::3]))
    numbers = len(program.operands) - len(arrays)
    kernel, grid, layout, results = _plan(program, arrays + (None,) * numbers, dtype, aligned)
    return kernel, grid, layout, [(shape, made, None, strides) for shape, made, strides in results if numbers >= 0]


def evaluate_at(program: ScalarFunction, descriptions: tuple[Description, ...], addresses: tuple[int, ...]) -> None:
    """`evaluate` outside a compiled step, for operands and then results that are not empty, and need not be arrays."""
    kernel, grid, layout, _ = _plan(program, descriptions, None, not functools.reduce(operator.or_, addresses) & 15)
    kernel.launch(grid, 1, THREADS, (*addresses, layout))


def convert(copy: ScalarFunction, x: Array, dtype: numpy.dtype, order: Shape | None) -> Array:
    """A new array in `dtype`, dense in `order`. Every weight goes through here at every step, hence the short path."""
    source = runtime.pointer(x)
    kernel, grid, layout, ((shape, _, strides),) = _conversion(
        copy, x.shape, x.strides, x.dtype, dtype, order, not source & 15
    )
    y = runtime.empty(shape, dtype, None, strides)
    if grid and scope.recorder is None and not (scope.prepares_a_graph or scope.shapes_vary):
        kernel.launch(grid, 1, THREADS, (source, runtime.pointer(y), layout))
    elif scope.fusing is None:
        if _is_needed_once(kernel, grid):
            kernel, grid, layout, _ = _conversion(copy, x.shape, x.strides, x.dtype, dtype, order, False, True)
        kernel(grid, THREADS, x, y, layout)
    else:
        scope.fusing.map(copy, (x,), (y,))
    return y


def _is_needed_once(kernel: Kernel, grid: int) -> bool:
    """Whether it would be built for a shape's first calls alone, since the graph will have fused kernels instead."""
    if not prefers_few_forms():
        return False
    return not kernel.is_ready_after(0 if scope.prepares_a_graph else max(grid - _FEW_BLOCKS, 0) * _SECONDS_PER_BLOCK)


@functools.lru_cache(4096)
def _conversion(
    copy: ScalarFunction,
    shape: Shape,
    strides: Shape,
    source: numpy.dtype,
    dtype: numpy.dtype,
    order: Shape | None,
    aligned: bool,
    is_general: bool = False,
) -> _Plan:
    target = shape, dense_strides(shape, order or tuple(range(len(shape))), dtype.itemsize), dtype
    return _plan(copy, ((shape, strides, source), target), None, aligned, is_general)


def _as_result(shape: Shape, strides: Shape, dtype: numpy.dtype) -> tuple[Shape, numpy.dtype, Shape | None]:
    """CuPy takes longer over an array whose strides are given."""
    is_usual = 0 in shape or strides == dense_strides(shape, tuple(range(len(shape))), dtype.itemsize)
    return shape, dtype, None if is_usual else strides


@functools.lru_cache(8192)
def _plan(
    program: ScalarFunction,
    descriptions: tuple[Description | None, ...],
    dtype: Any,
    aligned: bool,
    is_general: bool = False,
) -> _Plan:
    """A general kernel is slower, but serves all layouts, and if it is the interpreter most formulas too."""
    operands, given = descriptions[: len(program.operands)], descriptions[len(program.operands) :]
    dtypes = tuple(each and each[2] for each in operands)
    inputs = [each for each in operands if each]
    outputs = [each for each in given if each]
    shape = numpy.broadcast_shapes(*[each[0] for each in inputs + outputs])
    if any(each[0] != shape for each in outputs):
        raise ValueError(f"{program.name}: a result of shape {shape} does not fit an array of shape {outputs[0][0]}")
    order = _axis_order(shape, outputs + inputs)
    if not outputs:
        dtype = result_dtype(dtypes) if dtype is None else dtype
        outputs = [(shape, dense_strides(shape, order, dtype.itemsize), dtype)] * len(program.results)

    loop = merge_axes(shape, order, inputs + outputs)
    result_dtypes = tuple(each[2] for each in outputs)
    results = tuple([_as_result(*each) for each in outputs])
    is_copy = program.results == program.operands and len(operands) == 1
    if is_general:
        missing = interpreter.RANK - len(loop.sizes)
        loop = Loop((1,) * missing + loop.sizes, tuple([(0,) * missing + steps for steps in loop.strides]))
        width, access = 1, (STRIDED,) * len(loop.strides)
    elif is_copy and (tiled := transposition.plan(loop.sizes, loop.strides, inputs[0][2], *result_dtypes)):
        return _Plan(*tiled, results)
    else:
        width, access = choose_access(loop, [each[2].itemsize for each in inputs + outputs], aligned)
    reach = max(sum(n * abs(step) for n, step in zip(loop.sizes, steps)) for steps in loop.strides)
    total = math.prod(loop.sizes)
    narrow = max(total, reach) < 2**31 - THREADS * width
    if is_general and narrow and (any_formula := interpreter.interpreted(program, dtypes, result_dtypes, *loop)):
        return _Plan(any_formula, blocks(total), b"", results)
    source = _source(program, dtypes, result_dtypes, len(loop.sizes), width, access, narrow)
    layout = by_value([total, *loop.sizes, *(step for steps in loop.strides for step in steps)])
    kernel = getattr(generated(source), f"{program.name}_kernel")
    grid = blocks(blocks(total, width))
    return _Plan(kernel, grid, layout, results)


def _axis_order(shape: Shape, arrays: list[Description]) -> Shape:
    """Results follow the first dense full-size array, or a slice of a channels-last one, so that layout survives."""
    full = [(strides, dtype.itemsize) for own, strides, dtype in arrays if own == shape]
    for strides, itemsize in full:
        if (order := dense_order(shape, strides, itemsize)) is not None:
            return order
    if len(shape) > 2 and shape[1] > 1 and any(strides[1] == itemsize < strides[-1] for strides, itemsize in full):
        return channels_last(len(shape))
    return tuple(range(len(shape)))


def merge_axes(shape: Shape, order: Shape, arrays: list[Description]) -> Loop:
    broadcast = [
        (0,) * (len(shape) - len(own)) + tuple(0 if n == 1 else step // dtype.itemsize for n, step in zip(own, strides))
        for own, strides, dtype in arrays
    ]
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in order:
        steps = [strides[axis] for strides in broadcast]
        if shape[axis] == 1:
            continue
        if columns and columns[-1] == [step * shape[axis] for step in steps]:
            sizes[-1] *= shape[axis]
            columns[-1] = steps
        else:
            sizes.append(shape[axis])
            columns.append(steps)
    return Loop(tuple(sizes), tuple(zip(*columns))) if sizes else Loop((1,), ((1,),) * len(arrays))


def choose_access(loop: Loop, itemsizes: list[int], aligned: bool) -> tuple[int, tuple[str, ...]]:
    """How many elements of the fastest axis a thread takes, and how it reaches them in each array."""
    moving = [size for size, steps in zip(itemsizes, loop.strides) if steps[-1]]
    width = 16 // max(moving, default=16)
    if len(loop.sizes) > 1:
        width = math.gcd(width, loop.sizes[-1])

    def access(steps: Shape) -> str:
        if steps[-1] == 0:
            return SAME
        return VECTOR if aligned and steps[-1] == 1 and not any(step % width for step in steps[:-1]) else STRIDED

    return width, tuple(map(access, loop.strides))


_TEMPLATE = """{function}
using I = {index};
constexpr int RANK = {rank}, VEC = {width}, ARRAYS = {arrays};
struct Layout {{ Index total, size[RANK], stride[ARRAYS][RANK]; }};

KERNEL {name}_kernel({parameters}, Layout layout) {{
    I first = (I(blockIdx.x) * {threads} + threadIdx.x) * VEC;
    if (first >= I(layout.total)) return;
    I at[ARRAYS] = {{}}, step[ARRAYS];
    {unsigned} rest = first;
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) {{
        {unsigned} size = layout.size[axis];
        I position = axis ? rest % size : rest;
        if (axis) rest /= size;
        UNROLL for (int k = 0; k < ARRAYS; k++) at[k] += position * I(layout.stride[k][axis]);
    }}
    UNROLL for (int k = 0; k < ARRAYS; k++) step[k] = layout.stride[k][RANK - 1];
    // Only a single axis can end in part of a vector.
    int count = RANK == 1 && first + VEC > I(layout.total) ? I(layout.total) - first : VEC;
    {loads}
    UNROLL for (int i = 0; i < VEC; i++) compute({arguments});
    {stores}
}}
"""
_GATHER = "UNROLL for (int i = 0; i < VEC; i++) v{k}[i] = a{k}[at[{k}] + (i < count ? i : 0) * step[{k}]];"
_SCATTER = "UNROLL for (int i = 0; i < VEC; i++) if (i < count) a{k}[at[{k}] + i * step[{k}]] = v{k}[i];"
_LOADS = {
    VECTOR: "if (count == VEC) v{k} = load<VEC>(a{k} + at[{k}]); else {{ " + _GATHER + " }}",
    SAME: "UNROLL for (int i = 0; i < VEC; i++) v{k}[i] = a{k}[at[{k}]];",
    STRIDED: _GATHER,
}
_STORES = {VECTOR: "if (count == VEC) store(a{k} + at[{k}], v{k}); else {{ " + _SCATTER + " }}", STRIDED: _SCATTER}


@functools.lru_cache(2048)
def _source(
    program: ScalarFunction,
    dtypes: Dtypes,
    results: tuple[numpy.dtype, ...],
    rank: int,
    width: int,
    access: tuple[str, ...],
    narrow: bool,
) -> str:
    parameters, arguments, loads, stores = [], [], [], []
    k = 0
    for position, dtype in enumerate((*dtypes, *results)):
        if dtype is None:
            parameters.append(f"T number{position}")
            arguments.append(f"number{position}")
            continue
        is_result = position >= len(dtypes)
        parameters.append(f"{'' if is_result else 'const '}{c_type(dtype)}* a{k}")
        arguments.append(f"v{k}[i]")
        loads.append(f"Pack<Acc<{c_type(dtype)}>, VEC> v{k};")
        if is_result:
            stores.append(_STORES.get(access[k], _SCATTER).format(k=k))
        else:
            loads.append(_LOADS[access[k]].format(k=k))
        k += 1
    return _TEMPLATE.format(
        function=device_function(program, dtypes, results),
        name=program.name,
        index="int" if narrow else "Index",
        unsigned="unsigned" if narrow else "unsigned long long",
        rank=rank,
        width=width,
        arrays=k,
        threads=THREADS,
        parameters=", ".join(parameters),
        arguments=", ".join(arguments),
        loads="\n    ".join(loads),
        stores="\n    ".join(stores),
    )
