"""How a Variable becomes a Python number, or an array of NumPy's, CuPy's or another library's."""

from typing import TYPE_CHECKING, Any

import numpy

from dynchain.backends.cuda._transfer import gpu
from dynchain.configuration import config
from dynchain.core import conversions
from dynchain.core.dlpack_capsule import to_capsule
from dynchain.core.thread_state import state
from dynchain.utils._dtypes import Array, is_floating


class Convertible:
    if TYPE_CHECKING:  # Variable has these.
        _requires_grad: bool
        array: Any
        device: Any
        dtype: Any
        item: Any
        shape: Any
        size: Any

    def _passes_gradients(self) -> bool:
        is_recorded = config.enable_backprop or state.tangent_levels
        return self._requires_grad and bool(is_recorded) and self.array is not None and is_floating(self.dtype)

    def _only_element(self, wanted: str) -> Any:
        if self.size != 1:
            raise TypeError(f"Only a Variable of one element can be {wanted}, and this one has shape {self.shape}")
        return self.item()

    def __float__(self) -> float:
        if self._passes_gradients():
            conversions.refuse_inside_an_operation()
        return float(self._only_element("a float"))

    def __int__(self) -> int:
        return int(self._only_element("an int"))

    def __format__(self, specification: str) -> str:
        return format(self._only_element("formatted as a number"), specification) if specification else str(self)

    def __bool__(self) -> bool:
        if self.array is None or self.dtype.kind != "b":
            raise TypeError("Only a comparison's result has a truth value; use `is None`, or the Variable's .array")
        return self._only_element("true or false")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray:
        if (holder := conversions.for_numpy(self, dtype)) is not None:
            return holder
        if not isinstance(self.array, numpy.ndarray):
            raise TypeError(f"This Variable is on {self.device}; use dynchain.cuda.to_cpu(variable.array) for a copy")
        return numpy.asarray(self.array, dtype, copy=copy)

    def __cupy_get_ndarray__(self) -> Array:
        if self._passes_gradients():
            conversions.refuse_inside_cupy()
        return gpu(None).send(self.array) if isinstance(self.array, numpy.ndarray) else self.array

    def __dlpack__(self, **options: Any) -> Any:
        return to_capsule(self.array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()
