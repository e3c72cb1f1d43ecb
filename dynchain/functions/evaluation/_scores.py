"""Measures of predictions beyond plain accuracy. None of them has a gradient."""

from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, where
from dynchain.backends.ops import scatter
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._label_counts import over_labels
from dynchain.functions._on_arrays import OnArrays
from dynchain.functions.array._views import cast
from dynchain.functions.evaluation._accuracy import predicted_labels, share_right
from dynchain.functions.math._reduction import average
from dynchain.utils._checks import (
    as_integer,
    checked,
    delegating,
    invalid,
    require_choice,
    require_floating,
    require_integer,
    require_same_shape,
)
from dynchain.utils._dtypes import Array, accumulator, float64

_INT64 = numpy.dtype("int64")
_SUMMARY = "classification_summary"
_UNCOUNTED = -(2**62)


@formula
def _not_negative(y: Any) -> Any:
    return y >= 0


def binary_accuracy(y: Input, t: Input) -> Variable:
    """The share of labels `t` (0 or 1; -1 is ignored) that equal `y >= 0`. Both have one shape."""
    require_floating("binary_accuracy", y=y)
    require_integer("binary_accuracy", t=t)
    require_same_shape("binary_accuracy", y=y, t=t)
    node = OnArrays("binary_accuracy", lambda y, t: share_right(_not_negative(y, dtype=_INT64), t, -1, y.dtype))
    return over_labels(node(y, t), t, -1)


@formula
def _tallied(predicted: Any, t: Any, ignore: Any, classes: Any, uncounted: Any) -> Any:
    """The class under which an example counts as labelled, as predicted, and as found."""
    ignored = equal(t, ignore)
    labelled = where(ignored | (t >= classes), uncounted, t)
    chosen = where(ignored | (predicted >= classes), uncounted, predicted)
    return labelled, chosen, where(equal(predicted, t), labelled, uncounted)


@formula
def _rates(labelled: Any, predicted: Any, found: Any, weight: Any) -> Any:
    precision, recall = found / predicted, found / labelled
    return precision, recall, (1 + weight) * precision * recall / (weight * precision + recall)


def _summarize(y: Array, t: Array, classes: int | None, beta: float, ignore: int) -> tuple[Array, ...]:
    predicted = predicted_labels(_SUMMARY, y, t)
    if classes is None:
        classes = max(int(t.max()) + 1, 0) if t.size else 0
    ones = array_ops.full(t, t.shape, 1, float64)
    counts = [
        scatter.add_rows(ones, tally, classes, _SUMMARY, "label", ignore=_UNCOUNTED)
        for tally in _tallied(predicted, t, ignore, classes, _UNCOUNTED, dtype=_INT64)
    ]
    with numpy.errstate(invalid="ignore"):
        return *_rates(*counts, beta**2), array_ops.cast(counts[0], _INT64)


def classification_summary(
    y: Input, t: Input, label_num: int | None = None, beta: float = 1.0, ignore_label: int | None = -1
) -> tuple[Variable, ...]:
    """Precision, recall, F-beta score (float64) and number of labels (int64) of each class, as (label_num,).

    `y` is scores (batch, classes, ...) and `t` labels (batch, ...). A rate whose divisor is 0 is NaN.
    `label_num` defaults to the largest label plus 1, which on a GPU means waiting for the device.
    """
    if label_num is not None and as_integer(_SUMMARY, "label_num", label_num) < 0:
        raise ValueError(f"{_SUMMARY}: label_num must not be negative, got {label_num}")
    ignore = _UNCOUNTED if ignore_label is None else ignore_label
    return OnArrays(_SUMMARY, lambda y, t: _summarize(y, t, label_num, beta, ignore))(y, t)


@delegating
def precision(y: Input, t: Input, label_num: int | None = None, ignore_label: int | None = -1) -> tuple[Variable, ...]:
    """The precision and the number of labels of each class; see `classification_summary`."""
    return classification_summary(y, t, label_num, ignore_label=ignore_label)[::3]


@delegating
def recall(y: Input, t: Input, label_num: int | None = None, ignore_label: int | None = -1) -> tuple[Variable, ...]:
    """The recall and the number of labels of each class; see `classification_summary`."""
    return classification_summary(y, t, label_num, ignore_label=ignore_label)[1::2]


@delegating
def fbeta_score(
    y: Input, t: Input, label_num: int | None = None, beta: float = 1.0, ignore_label: int | None = -1
) -> tuple[Variable, ...]:
    """The F-beta score and the number of labels of each class; see `classification_summary`."""
    return classification_summary(y, t, label_num, beta, ignore_label)[2:]


@delegating
def f1_score(y: Input, t: Input, label_num: int | None = None, ignore_label: int | None = -1) -> tuple[Variable, ...]:
    """The F1 score and the number of labels of each class; see `classification_summary`."""
    return fbeta_score(y, t, label_num, ignore_label=ignore_label)


@formula
def _explained(residual: Any, total: Any) -> Any:
    return where(equal(total, 0), 0, 1 - residual / where(equal(total, 0), 1, total))


def r2_score(pred: Input, true: Input, sample_weight: Input = None, multioutput: str = "uniform_average") -> Variable:
    """The coefficient of determination over the batch, for `pred` and `true` (batch, ...); 0 where `true` is constant.

    `sample_weight` is (batch,). `multioutput='raw_values'` gives a score for each output, and the default their mean.
    """
    require_choice("r2_score", "multioutput", multioutput, ("uniform_average", "raw_values"))
    require_floating("r2_score", pred=pred, true=true)
    require_same_shape("r2_score", pred=pred, true=true)
    if pred.ndim == 0 or (sample_weight is not None and checked(sample_weight).shape != pred.shape[:1]):
        raise invalid(
            "r2_score", "pred (batch, ...) and sample_weight (batch,)", pred=pred, sample_weight=sample_weight
        )
    dtype = pred.dtype
    wide = max(accumulator(dtype), accumulator(true.dtype), key=lambda each: each.itemsize)
    pred, true = cast(as_array(pred), wide), cast(as_array(true), wide)
    weights = None if sample_weight is None else cast(as_array(sample_weight), wide)
    # Measured from the first example, a constant output has a variance of exactly 0.
    spread = true - true[:1]
    deviations = pred - true, spread - average(spread, 0, weights)
    scores = Elementwise(_explained)(*[average(each**2, 0, weights) for each in deviations])
    return cast(scores if multioutput == "raw_values" else average(scores), dtype)
