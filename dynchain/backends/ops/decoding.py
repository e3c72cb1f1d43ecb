"""Generating a token at a time: a cache of keys and values that is filled in place, and attention for few queries."""

import math
from typing import Any

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, by_value, ceil_power_of_two, load
from dynchain.backends.layout import HEADS_INSIDE, empty
from dynchain.utils._dtypes import Array

FEW_QUERIES = 4
_CACHE = "KeyValueCache", "position"


def _steps(x: Array, axes: int) -> bytes:
    return by_value([step // x.itemsize for step in x.strides[:axes]])


def append(keys: Array, values: Array, k: Array, v: Array, starts: Array, counts: Array | None) -> None:
    """Write each sample's first `counts` rows of k and v, (batch, heads, rows, size), from its row `starts` on.

    `starts` and `counts` are int64 (batch,). The caches are dense.
    """
    capacity = keys.shape[2]
    if on_gpu(keys):
        arrays = k, v, keys, values, _steps(k, 4), _steps(v, 4), starts, counts
        kernel = load("layers/key_value_cache.cu", T=k.dtype).append
        kernel(blocks(k.size), THREADS, *arrays, *k.shape, capacity, faults.mailbox(*_CACHE))
        return
    counts = numpy.full(len(k), k.shape[2]) if counts is None else counts
    faults.check_indices(*_CACHE, numpy.concatenate([starts[counts > 0], (starts + counts - 1)[counts > 0]]), capacity)
    for i, (start, count) in enumerate(zip(starts, counts)):
        keys[i, :, start : start + count], values[i, :, start : start + count] = k[i, :, :count], v[i, :, :count]


def takes(q: Array, k: Array, v: Array) -> bool:
    """Whether `attend` does, given that the three fit each other."""
    if not on_gpu(q) or q.ndim != 4 or q.shape[2] > FEW_QUERIES or not (q.size and v.size):
        return False
    rows = [x.shape[3] * x.itemsize for x in (q, v)]
    is_grouped = k.shape[:2] == v.shape[:2] and len(q) == len(k) and q.shape[1] >= k.shape[1]
    return is_grouped and all(size % 16 == 0 and size <= 32 * 16 for size in rows)


def _with_aligned_rows(x: Array) -> Array:
    steps = [step for step, n in zip(x.strides[:3], x.shape) if n > 1]
    fits = x.strides[3] == x.itemsize and math.gcd(runtime.pointer(x), 16, *steps) == 16
    return x if fits else array_ops.rearranged(x, x.dtype, None)


def attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    lead: int | None,
    window: int | None,
    offset: Array | None = None,
    lengths: Array | None = None,
) -> Array:
    """Attention under a `Band`. `offset` and `lengths` are int64, with one element or one for each sample."""
    q, k, v = map(_with_aligned_rows, (q, k, v))
    module, launch, y = _plan(q, v, window, False)
    limits: list[Any] = []
    for x in (offset, lengths):
        limits += [None, 0] if x is None else [array_ops.dense(x), int(x.size > 1)]
    arguments = q, k, v, y, *[_steps(x, 3) for x in (q, k, v)], v.shape[2], *limits
    module.attend(*launch, *arguments, v.shape[2] if lead is None else lead, window or 0, scale)
    return y


def append_and_attend(
    window: int | None, q: Array, k: Array, v: Array, keys: Array, values: Array, starts: Array, *tables: Array
) -> Array:
    """`append`, and `attend` at the offsets `starts`. First q and k are rotated, if there are cosines and sines."""
    q, k, v = map(_with_aligned_rows, (q, k, v))
    module, launch, y = _plan(q, values, window, bool(tables))
    cos, sin = map(array_ops.dense, tables) if tables else (None, None)
    # One table serves all samples, or all heads, unless it has that axis.
    steps = _steps(array_ops.broadcast_to(cos, (*q.shape[:3], *cos.shape[-2:])) if tables else q, 3)  # type: ignore[union-attr]
    arguments = q, k, v, keys, values, y, *[_steps(x, 3) for x in (q, k, v, keys)], keys.shape[2], starts, cos, sin
    module.append_and_attend(*launch, *arguments, steps, window or 0, q.shape[3] ** -0.5, faults.mailbox(*_CACHE))
    return y


def _plan(q: Array, v: Array, window: int | None, rotates: bool) -> tuple[Any, tuple[int, int], Array]:
    """The kernels, their grid and block, and the result."""
    (batch, heads, queries, size), (key_heads, _, value_size) = q.shape, v.shape[1:]
    y = empty(q, (batch, heads, queries, value_size), q.dtype, HEADS_INSIDE)
    lanes = ceil_power_of_two(max(size, value_size) * q.itemsize // 16)
    threads = 512 if batch * heads * queries <= 256 else 128  # Few blocks leave most of a GPU idle, unless wide.
    sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "QUERIES": queries, "SIZE": size, "VALUE_SIZE": value_size}
    options = {"LANES": lanes, "THREADS": threads, "HAS_WINDOW": bool(window), "ROTATES": rotates}
    return load("layers/decoding.cu", "", T=q.dtype, **sizes, **options), (batch * heads * queries, threads), y
