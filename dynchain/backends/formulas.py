"""Elementwise formulas: declared once in the scalar language, run on NumPy or as a generated kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.codegen import elementwise as on_cuda
from dynchain.backends.cuda.codegen import multi_tensor
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir import numpy_code as on_cpu
from dynchain.backends.ir import scalar
from dynchain.backends.ir.expression import ScalarFunction
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import Expr
from dynchain.utils._dtypes import Array

SMALL = on_cpu.SMALLEST_FOR_BLOCKS


class Formula(ScalarFunction):
    """A scalar function applied to every element of broadcast operands.

    Operands are arrays or Python numbers, and the first is an array. Half precision is computed in float32.
    """

    def __call__(self, *operands: Any, dtype: Any = None, out: Any = None) -> Any:
        """The result, or a tuple of them, laid out like the operands.

        `dtype` (a NumPy dtype) defaults to the first floating-point operand's. `out` is an array, or a tuple of them,
        to write into; it may be an operand, but may not overlap one in any other way.
        """
        backend = on_cpu if isinstance(operands[0], runtime.host_types) else on_cuda
        results = backend.evaluate(self, operands, dtype, out if out is None or type(out) is tuple else (out,))
        return results[0] if len(results) == 1 else results

    def evaluate(self, arrays: tuple[Array, ...], numbers: tuple[Any, ...] = (), dtype: Any = None) -> tuple:
        """The call, for operands that are `arrays` and then `numbers`, which is quicker. It gives new arrays."""
        if isinstance(arrays[0], runtime.host_types):
            return on_cpu.evaluate(self, arrays + numbers, dtype, None)
        return on_cuda.evaluate_arrays(self, arrays, numbers, dtype)

    def for_small_arrays(self, dtypes: tuple[numpy.dtype, ...]) -> Callable[..., tuple[Array, ...]]:
        """The function from NumPy arrays of `dtypes`, then numbers, to the results. It suits up to `SMALL` elements."""
        return on_cpu.on_whole_arrays(self, None, *dtypes, *[None] * (len(self.operands) - len(dtypes)))[0]

    def update_many(self, groups: Sequence[Sequence[Array]], scalars: Sequence[Any], writes: tuple[int, ...]) -> None:
        """Apply the formula in place to many groups of arrays, on a GPU in one launch.

        The operands are a group's arrays, which share a shape, followed by `scalars`: Python numbers, or 0-d arrays
        on the groups' device. Result i is written to the group's array `writes[i]`.
        """
        if groups and not isinstance(groups[0][0], runtime.host_types) and scope.fusing is None:
            groups = multi_tensor.update(self, groups, scalars, writes)
        for group in groups:
            self(*group, *scalars, out=tuple([group[i] for i in writes]))


def formula(function: Callable[..., Any]) -> Formula:
    """Decorator: the `Formula` of a Python function written in the scalar language. It may return a tuple."""
    operands = tuple(map(scalar.operand, inspect.signature(function).parameters))
    results = function(*operands)
    results = results if isinstance(results, tuple) else (results,)
    name = function.__name__.strip("_<>")
    return Formula(name, operands, tuple(map(scalar.as_expr, results)))


class Derivative(NamedTuple):
    """A formula that maps some derivatives to others.

    Its operands are the given derivatives, then the original's array operands `operands` and results `results`, then
    all the original's numbers. `sources` says where each derivative asked for comes from: a result of `formula` (i),
    a given derivative unchanged (~i), or nowhere, as it is zero (None).
    """

    formula: Formula | None
    operands: tuple[int, ...]
    results: tuple[int, ...]
    sources: tuple[int | None, ...]


@functools.cache
def gradient(original: Formula, arrays: int, given: tuple[int, ...], wanted: tuple[int, ...]) -> Derivative:
    """From the gradients of the results `given`, those of the operands `wanted`. The first `arrays` are arrays."""
    seeds = _fresh(original, "g", len(given))
    found = scalar.backpropagate([(original.results[j], seed) for j, seed in zip(given, seeds)])
    return _derivative(original, "grad", arrays, seeds, [found.get(original.operands[i]) for i in wanted])


@functools.cache
def tangent(original: Formula, arrays: int, given: tuple[int, ...]) -> Derivative:
    """From the tangents of the operands `given`, those of all results."""
    seeds = _fresh(original, "t", len(given))
    tangents: list[Expr | None] = []
    for result in original.results:
        # A scalar derivative is its own transpose, so the reverse rules serve.
        parts = [scalar.backpropagate([(result, s)]).get(original.operands[i]) for i, s in zip(given, seeds)]
        terms = [part for part in parts if part is not None]
        tangents.append(functools.reduce(scalar.add, terms) if terms else None)
    return _derivative(original, "tangent", arrays, seeds, tangents)


def _fresh(original: Formula, prefix: str, count: int) -> tuple[Expr, ...]:
    depth = max(operand.value.count("_") for operand in original.operands) + 1
    return tuple(scalar.operand(f"{prefix}{i}{'_' * depth}") for i in range(count))


def _derivative(
    original: Formula, suffix: str, arrays: int, seeds: tuple[Expr, ...], derivatives: list[Expr | None]
) -> Derivative:
    computed = [expr for expr in derivatives if expr is not None and expr not in seeds]
    sources = tuple(
        None if expr is None else ~seeds.index(expr) if expr in seeds else computed.index(expr) for expr in derivatives
    )
    if not computed:
        return Derivative(None, (), (), sources)
    # Reading a stored result is cheaper than computing it again, and often lets the operand be freed.
    stored = _fresh(original, "y", len(original.results))
    results = scalar.substitute(tuple(computed), {y: s for y, s in zip(original.results, stored) if y.op})
    used = set(scalar.ordered(results))
    from_operands = tuple(i for i in range(arrays) if original.operands[i] in used)
    from_results = tuple(j for j, symbol in enumerate(stored) if symbol in used)
    operands = (
        *seeds,
        *[original.operands[i] for i in from_operands],
        *[stored[j] for j in from_results],
        *original.operands[arrays:],
    )
    return Derivative(Formula(f"{original.name}_{suffix}", operands, results), from_operands, from_results, sources)
