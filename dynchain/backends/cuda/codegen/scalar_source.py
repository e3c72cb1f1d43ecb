"""Turns a formula into a CUDA device function."""

import functools
import math

import numpy

from dynchain.backends.cuda.runtime.kernel import c_type
from dynchain.backends.ir.expression import Dtypes, ScalarFunction, compute_dtype
from dynchain.backends.ir.scalar import ordered
from dynchain.utils._dtypes import float32, is_floating, is_half

_HALF_MATH = ("half_math::exp", "half_math::normcdf", "half_math::sigmoid")
_STEP_MATH: tuple[str, ...] = ("step_math::sqrt", "step_math::quotient")


@functools.lru_cache(2048)
def device_function(program: ScalarFunction, dtypes: Dtypes, results: tuple[numpy.dtype, ...]) -> str:
    """Source that defines the compute type `T` and `compute(operands..., results&...)` for one element."""
    compute = compute_dtype(dtypes, results)
    names = {operand: f"x{i}" for i, operand in enumerate(program.operands)}
    parameters = [f"{'T' if d is None or is_floating(d) else c_type(d)} x{i}" for i, d in enumerate(dtypes)]
    parameters += [f"Acc<{c_type(dtype)}>& y{j}" for j, dtype in enumerate(results)]
    lines = []
    for i, node in enumerate(ordered(program.results)):
        if node.op:
            names[node] = f"t{i}"
            lines.append(f"const auto t{i} = {node.op.cuda.format(*[names[arg] for arg in node.args])};")
        elif not node.is_operand:
            names[node] = _constant(node.value, is_floating(compute))
    lines += [f"y{j} = {names[result]};" for j, result in enumerate(program.results)]
    body = "".join(f"    {line}\n" for line in lines)
    includes = "".join(
        sorted({f'#include "{node.op.header}"\n' for node in ordered(program.results) if node.op and node.op.header})
    )
    signature = f"__device__ inline void compute({', '.join(parameters)})"
    if compute == float32:
        quick: tuple[str, ...] = _HALF_MATH if all(map(is_half, results)) else ("float_math::normcdf",)
        quick += _STEP_MATH * (program.is_a_step and all(d is None or is_floating(d) for d in dtypes))
        if used := [name for name in quick if f"{name.partition('::')[2]}(" in body]:
            includes, body = f'{includes}#include "quick_math.cuh"\n', f"    using {', '.join(used)};\n{body}"
    return f"{includes}using T = {c_type(compute)};\n{signature} {{\n{body}}}\n"


def _constant(value: float, floating: bool) -> str:
    text = "NOT_A_NUMBER" if math.isnan(value) else repr(value).replace("inf", "INF")
    return f"T({text})" if floating else f"({text})"
