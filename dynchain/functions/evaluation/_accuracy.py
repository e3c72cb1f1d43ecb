"""The share of right predictions."""

from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, maximum, not_equal
from dynchain.backends.layout import array_module
from dynchain.core.operation import Operation
from dynchain.core.variable import Input, Variable
from dynchain.functions._label_counts import over_labels
from dynchain.utils._checks import invalid, require_floating, require_integer
from dynchain.utils._dtypes import Array, float64


@formula
def _right_and_counted(predicted: Any, t: Any, ignore: Any) -> Any:
    return equal(predicted, t) & not_equal(t, ignore), not_equal(t, ignore)


@formula
def _share(right: Any, counted: Any) -> Any:
    return right / maximum(counted, 1)


def share_right(predicted: Array, t: Array, ignore_label: int | None, dtype: Any) -> Array:
    """Of the labels that are not ignored, the share that were predicted; 0 if there are none."""
    flags = _right_and_counted(predicted, t, -(2**62) if ignore_label is None else ignore_label, dtype=float64)
    return _share(*[array_ops.reduce(each, "sum", tuple(range(t.ndim))) for each in flags], dtype=dtype)


def predicted_labels(operation: str, y: Array, t: Array) -> Array:
    """Where the scores `y` peak, in the shape of the labels `t`."""
    require_floating(operation, y=y)
    require_integer(operation, t=t)
    positions = y.shape[:1] + y.shape[2:]
    if y.ndim < 2 or positions[: t.ndim] != t.shape or any(n != 1 for n in positions[t.ndim :]) or not y.shape[1]:
        raise invalid(operation, "y of shape (batch, classes, ...) and t of shape (batch, ...)", y=y, t=t)
    return array_module(y).argmax(y, 1).reshape(t.shape)


class _Accuracy(Operation):
    name = "accuracy"
    _gradient_kinds = ""

    def __init__(self, ignore_label: int | None) -> None:
        self.ignore_label = ignore_label

    def compute(self, y: Array, t: Array) -> Array:
        return share_right(predicted_labels(self.name, y, t), t, self.ignore_label, y.dtype)


def accuracy(y: Input, t: Input, ignore_label: int | None = None) -> Variable:
    """The share of labels `t` (batch, ...) at which the scores `y` (batch, classes, ...) peak. It has no gradient."""
    return over_labels(_Accuracy(ignore_label)(y, t), t, ignore_label)
