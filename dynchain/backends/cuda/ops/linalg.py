"""Inverses, solutions and decompositions on a GPU, in float64, with a launch or a few for each column.

Nothing waits to learn whether a matrix has an inverse or a factor: the result for one that has none holds NaN, and
the error is deferred as `_faults` describes.
"""

import math
from typing import Any

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.cuda.ops import scatter, selection
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, ceil_power_of_two, load
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, sqrt, where
from dynchain.utils._dtypes import Array, float64

_CELLS_PER_THREAD = 16
_INT32 = numpy.dtype("int32")
_SORT = "sort", "index"
_LARGEST_TEAM = 16


def _extended(a: Array, width: int) -> Array:
    """Square matrices in float64, with columns of the identity matrix to their right, up to `width`."""
    work, a = runtime.empty((*a.shape[:-1], width), float64), array_ops.converted(a, float64)
    load("algebra/linalg.cu").extend(blocks(work.size), THREADS, a, work, work.size, a.shape[-1], width)
    return work


def _eliminate(work: Array, fault: int | None) -> tuple[Array, Array]:
    """Gauss-Jordan elimination of the leading square of `work`, which is overwritten; and the determinants."""
    batch, (n, width) = work.shape[:-2], work.shape[-2:]
    count, module = math.prod(batch), load("algebra/linalg.cu")
    spare, determinants = runtime.empty(work.shape, float64), array_ops.full(work, batch, 1, float64)
    threads = min(max(ceil_power_of_two(n * width), 32), THREADS)
    grid = count, min(blocks(n * width, threads * _CELLS_PER_THREAD), 1024)
    for column in range(n):
        module.eliminate(grid, threads, work, spare, determinants, n, width, column, fault)
        work, spare = spare, work
    return work, determinants


def inverse(a: Array, operation: str) -> Array:
    n, fault = a.shape[-1], faults.mailbox(operation, faults.SINGULAR)
    return array_ops.copy_into(runtime.empty(a.shape, a.dtype), _eliminate(_extended(a, 2 * n), fault)[0][..., n:])


def solve(a: Array, b: Array, operation: str) -> Array:
    n, fault = a.shape[-1], faults.mailbox(operation, faults.SINGULAR)
    work = _extended(a, n + b.shape[-1])
    array_ops.copy_into(work[..., n:], b)
    return array_ops.rearranged(_eliminate(work, fault)[0][..., n:], a.dtype, None)


def determinant(a: Array, operation: str) -> Array:
    return array_ops.cast(_eliminate(_extended(a, a.shape[-1]), None)[1], a.dtype)


def cholesky(a: Array, operation: str) -> Array:
    n, rows = a.shape[-1], math.prod(a.shape[:-1])
    wide, factor = array_ops.dense(array_ops.cast(a, float64)), runtime.empty(a.shape, float64)
    fault = faults.mailbox(operation, faults.INDEFINITE)
    for column in range(n):
        load("algebra/linalg.cu").cholesky_column(blocks(rows, 32), 32, wide, factor, rows, n, column, fault)
    return array_ops.cast(factor, a.dtype)


def _cells(rows: int, columns: int) -> tuple[Array, Array]:
    """The row and the column of each cell, as arrays that broadcast."""
    positions = selection.count_up(0, max(rows, columns), _INT32)
    return positions[:rows, None], positions[:columns]


@formula
def _upper(reflected: Any, diagonal: Any, row: Any, column: Any) -> Any:
    return where(row < column, reflected, where(equal(row, column), diagonal, 0))


def qr(a: Array, full: bool) -> tuple[Array, Array]:
    batch, (m, n) = a.shape[:-2], a.shape[-2:]
    count, module, steps = math.prod(batch), load("algebra/decompositions.cu"), min(m, n)
    kept, threads = m if full else steps, min(max(ceil_power_of_two(m) // 4, 32), THREADS)
    columns, diagonal = array_ops.rearranged(a.swapaxes(-1, -2), float64, None), runtime.empty((*batch, steps), float64)
    for k in range(steps):
        module.reflect_later(count * (n - k), threads, columns, diagonal, n, m, k)
    q, r = runtime.empty((*batch, kept, m), float64), array_ops.zeros(a, (*batch, kept, n), float64)
    module.reflect_units(count * kept, threads, columns, q, n, m, kept)
    _upper(columns.swapaxes(-1, -2)[..., :steps, :], diagonal[..., None], *_cells(steps, n), out=r[..., :steps, :])
    return q.swapaxes(-1, -2), r


@formula
def _unless_turning(x: Any, turned: Any) -> Any:
    return where(turned > 0, math.nan, x)


def _orthogonalized(a: Array) -> Array:
    """`J @ a` and J side by side, for an orthogonal J that makes the rows of the square `a` orthogonal."""
    batch, n = a.shape[:-2], a.shape[-1]
    work, size = _extended(a, 2 * n), min(blocks(n, 2), _LARGEST_TEAM)
    teams = 2 * blocks(n, 2 * size)
    # 256 rows take about 11 sweeps, or 27 if their lengths cluster. The host cannot ask whether they are done, so it
    # launches plenty, and the spare ones return at once.
    most = 12 + 4 * n.bit_length()
    sweeps, passes = (1, most) if teams == 2 else (most, 1)
    turned, before = array_ops.zeros(a, (sweeps, *batch, 1, 1), _INT32), None
    rotate_teams = load("algebra/decompositions.cu").rotate_teams
    for sweep in range(sweeps):
        marks = turned[sweep]
        for meeting in range(teams - 1):
            rotate_teams(math.prod(batch) * teams // 2, 32 * size, work, before, marks, n, teams, meeting, passes)
        before = marks
    return _unless_turning(work, before)


def _in_order(keys: Array, rows: Array, descending: bool) -> tuple[Array, Array, Array]:
    """The keys sorted, the rows that they belong to, and where those came from."""
    order = selection.sorted_positions(keys, keys.shape[-1], descending)
    flat = selection.flatten_along(order, keys.shape, keys.ndim - 1, "sort")
    keys, rows = array_ops.reshape(keys, (keys.size,)), array_ops.reshape(rows, (keys.size, rows.shape[-1]))
    return scatter.take(keys, flat, 0, _SORT, None, False), scatter.take(rows, flat, 0, _SORT, None, False), order


def _row_products(a: Array, b: Array) -> Array:
    return array_ops.reduce(array_ops.multiply(a, b), "sum", (a.ndim - 1,))


@formula
def _shifted(a: Any, squared_norm: Any, row: Any, column: Any) -> Any:
    return a + where(equal(row, column), sqrt(squared_norm), 0)


@formula
def _root(x: Any) -> Any:
    return sqrt(x)


@formula
def _with_sign(x: Any, diagonal: Any) -> Any:
    return where(diagonal < 0, -x, x)


def eigh(a: Array) -> tuple[Array, Array]:
    # With no eigenvalue below 0, the singular vectors are the eigenvectors.
    n, squared_norm = a.shape[-1], array_ops.reduce(array_ops.multiply(a, a), "sum", (a.ndim - 2, a.ndim - 1), True)
    vectors = array_ops.dense(_orthogonalized(_shifted(a, squared_norm, *_cells(n, n)))[..., n:])
    values, vectors, _ = _in_order(_row_products(array_ops.matmul(vectors, a), vectors), vectors, False)
    return values, vectors.swapaxes(-1, -2)


def svd(a: Array, full: bool) -> tuple[Array, Array, Array]:
    m, n = a.shape[-2:]
    if m < n:
        v, s, ut = svd(a.swapaxes(-1, -2), full)
        return ut.swapaxes(-1, -2), s, v.swapaxes(-1, -2)
    # With the longest columns first, the rows of R are nearly orthogonal already.
    columns = array_ops.dense(a.swapaxes(-1, -2))
    _, columns, origins = _in_order(_row_products(columns, columns), columns, True)
    u, r = qr(columns.swapaxes(-1, -2), full)
    work = _orthogonalized(r[..., :n, :])
    squares, work, _ = _in_order(_row_products(work[..., :n], work[..., :n]), work, True)
    array_ops.copy_into(u[..., :n], array_ops.matmul(u[..., :n], work[..., n:].swapaxes(-1, -2)))
    # This scales the rows to length 1, and finds directions for those that are 0.
    v, lengths = qr(work[..., :n].swapaxes(-1, -2), False)
    diagonal = lengths.reshape(*squares.shape[:-1], n * n)[..., :: n + 1, None]
    v = _in_order(origins, v, False)[1]
    return u, _root(squares), _with_sign(v.swapaxes(-1, -2), diagonal)
