"""Turns a formula into NumPy code."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends._expression import Dtypes, Program, compute_dtype, result_dtype
from dynchain.backends._scalar import Expr, ordered
from dynchain.utils._dtypes import Array, is_floating

# A long formula runs in pieces of this many elements, so that its temporaries stay in the cache.
_BLOCK = 1 << 15


def evaluate(program: Program, operands: tuple[Any, ...], dtype: Any, out: tuple[Array, ...] | None) -> tuple:
    dtypes = tuple([x.dtype if type(x) is numpy.ndarray else _other_dtype(x) for x in operands])
    function, steps = _generate(program, dtypes, dtype if out is None else tuple([y.dtype for y in out]))
    if steps > 2 and operands[0].size > 2 * _BLOCK and _can_split((*operands, *(out or ()))):
        return _in_blocks(function, operands, out)
    results = function(*operands)
    if out is None:
        return results
    for target, result in zip(out, results):
        target[...] = result
    return out


def _other_dtype(operand: Any) -> numpy.dtype | None:
    return operand.dtype if isinstance(operand, numpy.ndarray) else None


def _can_split(operands: tuple[Any, ...]) -> bool:
    shape = operands[0].shape
    return all(x.shape == shape and x.flags.c_contiguous for x in operands if numpy.ndim(x))


def _in_blocks(function: Callable[..., tuple], operands: tuple[Any, ...], out: tuple[Array, ...] | None) -> tuple:
    flat = [(x.reshape(-1), True) if numpy.ndim(x) else (x, False) for x in operands]
    for start in range(0, operands[0].size, _BLOCK):
        block = slice(start, start + _BLOCK)
        results = function(*[x[block] if split else x for x, split in flat])
        out = out or tuple(numpy.empty(operands[0].shape, y.dtype) for y in results)
        for target, result in zip(out, results):
            target.reshape(-1)[block] = result
    assert out is not None
    return out


@functools.lru_cache(4096)
def _generate(program: Program, dtypes: Dtypes, requested: Any) -> tuple[Callable[..., tuple], int]:
    """A Python function of the operands, and how many array operations it makes."""
    if not isinstance(requested, tuple):
        requested = (result_dtype(dtypes) if requested is None else requested,) * len(program.results)
    compute = compute_dtype(dtypes, requested)
    scope: dict[str, Any] = {"compute": compute, "number": compute.type, "asarray": numpy.asarray, "spread": _spread}
    scope["__name__"] = __name__
    names = {operand: f"x{i}" for i, operand in enumerate(program.operands)}
    arrays = {operand for operand, dtype in zip(program.operands, dtypes) if dtype is not None}
    nodes = ordered(program.results)
    lines = []
    for operand, dtype in zip(program.operands, dtypes):
        name = names[operand]
        if operand in nodes and dtype is None:
            lines.append(f"{name} = number({name})")
        elif operand in nodes and dtype is not None and is_floating(dtype) and dtype != compute:
            lines.append(f"{name} = {name}.astype(compute)")

    uses = Counter([*(arg for node in nodes for arg in node.args), *program.results])
    for i, node in enumerate(nodes):
        if node not in names:
            text = _text(node, names, scope, compute)
            # An expression used once stays nested, so that NumPy can reuse its buffer.
            if node.op and uses[node] > 1:
                lines.append(f"t{i} = {text}")
                text = f"t{i}"
            names[node] = text

    returned = []
    for j, (result, dtype) in enumerate(zip(program.results, requested)):
        scope[f"dtype{j}"] = dtype
        is_new_array = result.op and arrays <= set(ordered((result,))) and result not in program.results[:j]
        others = ", ".join(names[operand] for operand in program.operands if operand in arrays)
        text = names[result]
        returned.append(f"asarray({text}, dtype{j})" if is_new_array else f"spread({text}, dtype{j}, {others})")
    lines.append(f"return ({', '.join(returned)},)")
    parameters = ", ".join(names[operand] for operand in program.operands)
    source = f"def evaluate({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    exec(compile(source, f"<formula {program.name}>", "exec"), scope)
    return scope["evaluate"], sum(node.op is not None for node in nodes)


def _text(node: Expr, names: dict[Expr, str], scope: dict[str, Any], compute: numpy.dtype) -> str:
    name = f"k{len(scope)}"
    if node.op is None:
        scope[name] = compute.type(node.value) if compute.kind == "f" else node.value
        return name
    args = [names[arg] for arg in node.args]
    if isinstance(node.op.numpy, str):
        return node.op.numpy.format(*args)
    scope[name] = node.op.numpy
    return f"{name}({', '.join(args)})"


def _spread(result: Any, dtype: numpy.dtype, *operands: Array) -> Array:
    """A result that may be an operand itself, or ignores some operands, as a new array of the full shape."""
    shape = numpy.shape(result)
    if all(x.shape == shape for x in operands):
        return numpy.array(result, dtype)
    return numpy.array(
        numpy.broadcast_to(result, numpy.broadcast_shapes(*[x.shape for x in operands])), dtype, order="C"
    )
