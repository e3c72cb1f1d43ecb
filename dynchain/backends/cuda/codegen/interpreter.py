"""One kernel that is given its formula as data. A compiled step's first call then builds none for most formulas."""

import functools
import math
import struct
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, c_type, generated
from dynchain.backends.ir import erf, limits, scalar
from dynchain.backends.ir.expression import Dtypes, ScalarFunction, compute_dtype
from dynchain.utils._dtypes import Shape, float32

RANK = 5
_ARRAYS, _NUMBERS, _STEPS = 16, 32, 96
_KINDS = "float", "half", "bfloat16", "bool"
_SLOW_TO_BUILD = scalar.floor_divide, scalar.fmod, scalar.power
_KNOWN = [x for x in (*vars(scalar).values(), *vars(limits).values(), erf.normal_cdf) if type(x) is scalar.Primitive]
_TEXTS = ["number", "load", "store", *dict.fromkeys(x.cuda for x in _KNOWN if x not in _SLOW_TO_BUILD)]

_TEMPLATE = """#include "quick_math.cuh"
using T = float;
constexpr int RANK = {rank}, STEPS = {steps};
struct Program {{
    struct {{ unsigned char operation, a, b, c; }} steps[STEPS];  // Each leaves a value, which later ones name.
    int count, total, size[RANK], unused;
    struct {{ int kind, stride[RANK]; }} layouts[{arrays}];
    void* arrays[{arrays}];
    T numbers[{numbers}];
}};

KERNEL interpret(const __grid_constant__ Program p) {{
    using float_math::normcdf;
    if (thread_index() >= p.total) return;
    int place[RANK];
    unsigned rest = thread_index();
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) place[axis] = rest % p.size[axis], rest /= p.size[axis];
    T values[STEPS];
    values[0] = 0;
    _Pragma("unroll 1") for (int n = 0; n < p.count; n++) {{
        auto step = p.steps[n];
        T b = values[step.b], y = 0;
        if (step.operation == 0) {{
            y = p.numbers[step.a];
        }} else if (step.operation <= 2) {{
            int at = 0;
            UNROLL for (int axis = 0; axis < RANK; axis++) at += place[axis] * p.layouts[step.a].stride[axis];
            auto move = [&](auto* cells) {{ if (step.operation == 1) y = cells[at]; else cells[at] = b; }};
            switch (p.layouts[step.a].kind) {{ {moves} }}
        }} else {{
            T a = values[step.a], c = values[step.c];
            switch (step.operation) {{
                {operations}
            }}
        }}
        values[n] = y;
    }}
}}
"""


@functools.cache
def _source() -> str:
    moves = [f"case {i}: move(static_cast<{kind}*>(p.arrays[step.a])); break;" for i, kind in enumerate(_KINDS)]
    operations = [f"case {i}: y = {text.format(*'abc')}; break;" for i, text in enumerate(_TEXTS)][3:]
    sizes = {"rank": RANK, "steps": _STEPS, "arrays": _ARRAYS, "numbers": _NUMBERS}
    return _TEMPLATE.format(**sizes, moves=" ".join(moves), operations="\n                ".join(operations))


def kernel() -> Kernel:
    return generated(_source()).interpret


class Interpreted:
    """Is called as a formula's own kernel is, with one element to a thread."""

    def __init__(self, dtypes: Dtypes, constants: list[float], program: bytes) -> None:
        self._dtypes, self._constants, self._program = dtypes, constants, program
        arrays = sum(dtype is not None for dtype in dtypes)
        numbers = len(dtypes) - arrays + len(constants)
        self._pack = struct.Struct(f"{arrays}Q{8 * (_ARRAYS - arrays)}x{4 * numbers}s{4 * (_NUMBERS - numbers)}x").pack

    def __call__(self, grid: int, threads: int, *arguments: Any) -> None:
        addresses = [runtime.pointer(x) for x, dtype in zip(arguments, self._dtypes) if dtype is not None]
        numbers = [x for x, dtype in zip(arguments, self._dtypes) if dtype is None] + self._constants
        with numpy.errstate(over="ignore"):
            given = self._pack(*addresses, numpy.array(numbers, float32).tobytes())
        kernel()(grid, threads, self._program + given)


def interpreted(
    formula: ScalarFunction, dtypes: Dtypes, results: Dtypes, sizes: Shape, strides: tuple[Shape, ...]
) -> Interpreted | None:
    """None unless it computes in float32, on no integers, with the usual primitives. Offsets must fit an int."""
    every, nodes = dtypes + results, scalar.ordered(formula.results)
    kinds = [c_type(dtype) for dtype in every if dtype is not None]
    constants = [node for node in nodes if not (node.op or node.is_operand)]
    numbers = [x for x, dtype in zip(formula.operands, dtypes) if dtype is None] + constants
    if not {*kinds} <= {*_KINDS} or compute_dtype(dtypes, results) != float32 or len(sizes) != RANK:  # type: ignore[arg-type]
        return None
    fits = len(kinds) <= _ARRAYS and len(numbers) <= _NUMBERS and len(nodes) + len(results) <= _STEPS
    if not fits or any(node.op and node.op.cuda not in _TEXTS for node in nodes):
        return None
    arrays, steps = [x for x in formula.operands if x not in numbers], list[tuple[int, ...]]()
    for node in nodes:
        if node.op:
            steps.append((_TEXTS.index(node.op.cuda), *map(nodes.index, node.args)))
        else:
            steps.append((0, numbers.index(node)) if node in numbers else (1, arrays.index(node)))
    steps += [(2, len(arrays) + i, nodes.index(result)) for i, result in enumerate(formula.results)]
    code = b"".join(bytes(step).ljust(4, b"\0") for step in steps).ljust(4 * _STEPS, b"\0")
    layouts = [n for kind, own in zip(kinds, strides) for n in (_KINDS.index(kind), *own)]
    cells = numpy.array([len(steps), math.prod(sizes), *sizes, 0, *layouts], "int32").tobytes()
    program = code + cells.ljust(4 * (RANK + 3 + _ARRAYS * (RANK + 1)), b"\0")
    return Interpreted(every, [node.value for node in constants], program)
