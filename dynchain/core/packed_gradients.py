"""Many weights' gradients in one flat array, so that adding them to those from an earlier backward is one launch."""

from __future__ import annotations

from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.utils._dtypes import Array


class PackedGradients:
    def __init__(self, flat: Array) -> None:
        self._flat, self._kind = flat, (flat.size, flat.dtype, runtime.device_id())
        self._views: dict[int, Array] = {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()  # A copy of a gradient lies in no flat array.

    def view(self, offset: int, shape: tuple[int, ...]) -> Array:
        """The gradient that starts `offset` bytes into the array."""
        view = self._views[offset] = graphs.view(self._flat, offset, shape, self._kind[1])
        return view

    def has(self, array: Array, offset: int) -> bool:
        return self._views[offset] is array

    def plus(self, other: PackedGradients, sums: Sums) -> PackedGradients | None:
        """None unless the two are alike. They must not change while `sums` is in use."""
        if self._kind != other._kind or self._kind[2] != runtime.device_id():
            return None
        if (total := sums.get((self, other))) is None:
            total = sums[self, other] = PackedGradients(array_ops.add(self._flat, other._flat))
        return total


Sums = dict[tuple[PackedGradients, PackedGradients], PackedGradients]
