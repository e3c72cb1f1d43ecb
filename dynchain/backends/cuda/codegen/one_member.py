"""Kernels for one member of a group. They are slow, but depend only on its formula and dtypes, so serve any shape."""

import math
import struct
from typing import Any

import numpy

from dynchain.backends.cuda.codegen.reduction import STRUCTS, combined_in, identity
from dynchain.backends.cuda.codegen.scalar_source import device_function
from dynchain.backends.cuda.runtime.kernel import THREADS, Kernel, blocks, c_type, ceil_power_of_two, generated
from dynchain.backends.ir.expression import compute_dtype
from dynchain.backends.ir.program import NOTHING_IGNORED, Call, Gather, Group, Indexed, Launcher, Map, Member, Reduce
from dynchain.backends.ir.views import View

_RANK = 8
_INT64 = numpy.dtype("int64")

_TEMPLATE = """#include "fused.cuh"
{definitions}
constexpr int RANK = {rank}, VIEWS = {views};
struct Job {{
    Index origin[VIEWS];  // An address, or the first of some positions.
    Index total, rank, size[RANK], stride[VIEWS][RANK];
    {numbers}
}};

// The fastest axis is the first.
__device__ inline void locate(const Job& job, unsigned index, Index (&at)[VIEWS]) {{
    EACH(v, VIEWS) at[v] = 0;
    EACH(axis, RANK) if (axis < job.rank) {{
        unsigned size = job.size[axis], place = index % size;
        index /= size;
        EACH(v, VIEWS) at[v] += Index(place) * job.stride[v][axis];
    }}
}}

#define CELL(type, v) reinterpret_cast<type*>(job.origin[v])[at[v]]
KERNEL one_member(const Job job) {{
    Index at[VIEWS];
    {body}
}}
"""
_EACH_ELEMENT = "if (thread_index() >= job.total) return;", "locate(job, thread_index(), at);"
# The `n1` lanes of a team share the `n0` terms of one of a result's `n2` parts, which lie `n3` apart.
_REDUCTION = """Index team = thread_index() / job.n1, part = team % job.n2, first = team / job.n2 * job.n0;
    Index lane = threadIdx.x % job.n1;
    {combined} total = job.n4;
    for (Index i = part * job.n1 + lane; first < job.total && i < job.n0; i += job.n2 * job.n1) {{
        locate(job, first + i, at);
        total = {operation}()(total, {combined}(Acc<{source}>(CELL({source}, 0))));
    }}
    total = lanes_reduce(total, int(job.n1), {operation}());
    if (lane || first >= job.total) return;
    locate(job, first, at);
    at[1] += part * job.n3;
    CELL({result}, 1) = rounded<{result}>(total * job.n5);"""

_Number = tuple[Any, numpy.dtype]


def suits(group: Group) -> bool:
    return group.size < 2**31 and len(group.shape) <= _RANK


def kernel_for(member: Member) -> Kernel:
    return _described(member)[0]


def launch_of(member: Member) -> Call:
    """All its views must be in memory, or be positions."""
    kernel, views, numbers = _described(member)
    shape, leader = views[0].shape, max(views, key=lambda view: view.size)
    reduced = member.axes if type(member) is Reduce else frozenset[int]()
    moving = frozenset().union(*[view.axes for view in views])
    axes = sorted(moving, key=lambda axis: (axis not in reduced, abs(leader.strides[axis]) or math.inf))
    threads = total = math.prod(shape[axis] for axis in axes)
    if type(member) is Reduce:
        threads = total // numbers[0][0] * numbers[1][0] * member.parts
    rows, padding = [shape, *[view.strides for view in views]], [0] * (_RANK - len(axes))
    cells = [total, len(axes), *[n for row in rows for n in [row[axis] for axis in axes] + padding]]
    with numpy.errstate(over="ignore"):
        given = [dtype.type(value).tobytes().ljust(8, b"\0") for value, dtype in numbers]
    fixed = b"".join([struct.pack(f"{len(cells)}q", *cells), *given])
    # A table, and the parts of a result, start where the first of their cells does.
    inputs = tuple([view for view in member.reads if view.buffer.is_in_memory])

    def launch(*addresses: int) -> None:
        found = {view[:2]: address for view, address in zip(inputs + member.writes, addresses)}
        origins = [found[x[:2]] if x.buffer.is_in_memory else x.offset // x.dtype.itemsize for x in views]
        kernel(blocks(threads), THREADS, struct.pack(f"{len(views)}q", *origins) + fixed)

    return Call(member.name, lambda views: Launcher(launch, 0, kernel), inputs, member.writes, member.line)


def _described(member: Member) -> tuple[Kernel, list[View], list[_Number]]:
    describe: Any = _map if type(member) is Map else _reduce if type(member) is Reduce else _indexed
    definitions, body, views, numbers = describe(member)
    declared = " ".join(f"alignas(8) {c_type(dtype)} n{i};" for i, (_, dtype) in enumerate(numbers))
    parts = {"definitions": definitions, "numbers": declared, "body": "\n    ".join(body)}
    return generated(_TEMPLATE.format(rank=_RANK, views=len(views), **parts)).one_member, views, numbers


def _value(view: View, number: int) -> str:
    kind = c_type(view.dtype)
    text = f"CELL({kind}, {number})" if view.buffer.is_in_memory else f"job.origin[{number}] + at[{number}]"
    return f"Acc<{kind}>({text})"


def _map(member: Map) -> tuple[str, list[str], list[View], list[_Number]]:
    """The formula has the very text that it has in a group, since two kernels' values may be compared."""
    dtypes = tuple([x.dtype if type(x) is View else None for x in member.operands])
    results = tuple([view.dtype for view in member.writes])
    views, numbers, arguments = list[View](), list[_Number](), []
    for x in member.operands:
        if type(x) is View:
            arguments.append(_value(x, len(views)))
            views.append(x)
        else:
            arguments.append(f"job.n{len(numbers)}")
            numbers.append((x, compute_dtype(dtypes, results)))
    kinds = list(enumerate(map(c_type, results)))
    body = [
        *_EACH_ELEMENT,
        *[f"Acc<{kind}> y{i};" for i, kind in kinds],
        f"formula::compute({', '.join(arguments + [f'y{i}' for i, _ in kinds])});",
        *[f"CELL({kind}, {len(views) + i}) = y{i};" for i, kind in kinds],
    ]
    function = device_function(member.formula, dtypes, results)
    return f"namespace formula {{\n{function}}}", body, [*views, *member.writes], numbers


def _reduce(member: Reduce) -> tuple[str, list[str], list[View], list[_Number]]:
    source, result = member.source, member.result
    combined, terms = combined_in(source.dtype, result.dtype), math.prod(source.shape[axis] for axis in member.axes)
    lanes = min(ceil_power_of_two(blocks(terms, 4 * member.parts)), THREADS)
    kinds = dict(zip(("source", "result", "combined"), map(c_type, (source.dtype, result.dtype, combined))))
    numbers = [(n, _INT64) for n in (terms, lanes, member.parts, result.size)]
    numbers += [(identity(member.name, combined), combined), (member.scale, combined)]  # type: ignore[list-item]
    return "", [_REDUCTION.format(**kinds, operation=STRUCTS[member.name])], [source, result], numbers


def _indexed(member: Indexed) -> tuple[str, list[str], list[View], list[_Number]]:
    rows, kind, bounds = member.rows, c_type(member.cell.dtype), numpy.iinfo(member.index.dtype)
    numbers = [(rows.count, _INT64), (rows.step, _INT64)]
    if max(bounds.min, NOTHING_IGNORED + 1) <= rows.ignored <= bounds.max:
        numbers.append((rows.ignored, member.index.dtype))
    body = [
        *_EACH_ELEMENT,
        f"auto found = row_at<{rows.wrap:d}, Index>({_value(member.index, 1)}, job.n0{', job.n2' * len(numbers[2:])});",
        "at[2] += (found < 0 ? 0 : found) * job.n1;",
    ]
    if type(member) is Gather:
        otherwise = f"found == IGNORED ? Acc<{kind}>(0) : spoiled<Acc<{kind}>>()"
        body.append(f"CELL({kind}, 0) = found >= 0 ? {_value(member.cell, 2)} : {otherwise};")
    else:
        term = f"found >= 0 ? {kind}({_value(member.value, 0)}) : spoiled<{kind}>()"
        body.append(f"if (found != IGNORED) atomicAdd(&CELL({kind}, 2), {term});")
    return "", body, [member.value, member.index, member.cell], numbers
