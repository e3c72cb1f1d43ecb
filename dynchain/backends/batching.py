"""Work on many arrays with few launches."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen import multi_tensor, reduction
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.devices import get_device_from_array, is_cupy_array
from dynchain.backends.formulas import Formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.layout import axis_order
from dynchain.utils._dtypes import Array, float32, float64


def device_number(array: Array) -> int:
    return array.data.device_id if is_cupy_array(array) else -1


class Launch(NamedTuple):
    """The arguments of `Formula.update_many` that groups must share to run together."""

    formula: Formula
    scalars: tuple[Any, ...]
    writes: tuple[int, ...]
    device: int

    def run(self, groups: Sequence[Sequence[Array]]) -> None:
        is_current = self.device < 0 or self.device == runtime.device_id()
        with contextlib.nullcontext() if is_current else runtime.using_device(self.device):
            self.formula.update_many(groups, self.scalars, self.writes)


class Batch:
    """In-place updates, queued by launch."""

    def __init__(self) -> None:
        self.queues: dict[Any, tuple[Launch, list[Sequence[Array]]]] = {}
        self._claimed: set[int] = set()

    def queue(self, launch: Launch) -> list[Sequence[Array]]:
        """The list to append groups to. It stays valid after `run`."""
        scalars = tuple([x if type(x) is float else id(x) for x in launch.scalars])  # Arrays cannot be hashed.
        return self.queues.setdefault((launch.formula, scalars, launch.writes, launch.device), (launch, []))[1]

    def claim(self, array: Array) -> None:
        """Call before queueing a write to `array`. Tied weights come twice, and would race within one launch."""
        if id(array) in self._claimed:
            self.run()
        self._claimed.add(id(array))

    def run(self) -> None:
        for launch, groups in self.queues.values():
            if groups:
                launch.run(groups)
                groups.clear()
        self._claimed.clear()


def totals(terms: Formula, arrays: Sequence[Array], scalars: Sequence[float]) -> list[Array]:
    """The sum of each result of `terms(x, scalar)` over all elements of arrays that each have a scalar.

    The sums are 0-d arrays on the first array's device. Nothing waits for them, and a GPU does not store the terms.
    """
    dtype = float64 if any(array.dtype == float64 for array in arrays) else float32
    by_device: dict[int, list[tuple[Array, float]]] = {}
    for array, scalar in zip(arrays, scalars):
        by_device.setdefault(device_number(array), []).append((array, scalar))
    first, *others = [_totals_on_one_device(terms, pairs, dtype) for pairs in by_device.values()]
    device = get_device_from_array(arrays[0])
    with device.create_context():
        for parts in others:
            for total, part in zip(first, parts):
                array_ops.add(total, device.send(part), out=total)
    return first


def _totals_on_one_device(terms: Formula, pairs: list[tuple[Array, float]], dtype: Any) -> list[Array]:
    first = pairs[0][0]
    with get_device_from_array(first).create_context():
        if on_gpu(first) and scope.fusing is None:
            gapless = [(x if axis_order(x) is not None else array_ops.dense(x), scalar) for x, scalar in pairs]
            sums = array_ops.reduce(multi_tensor.partial_sums(terms, gapless, dtype), "sum", (1,))
            return [sums[j, ...] for j in terms.all_results]
        parts = [array_ops.zeros(first, (len(pairs),), dtype) for _ in terms.results]
        for i, (array, scalar) in enumerate(pairs):
            for part, x in zip(parts, terms.evaluate((array,), (scalar,), dtype) if array.size else ()):
                if on_gpu(x):
                    reduction.reduce(x, "sum", tuple(range(x.ndim)), dtype, 1, part[i, ...])
                else:
                    part[i] = x.sum()
        return [array_ops.reduce(part, "sum", (0,)) for part in parts]
