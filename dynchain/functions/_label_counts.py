"""Telling an Evaluator how many labels a loss or an accuracy is the mean of."""

from dynchain.backends import array_ops
from dynchain.backends.devices import on_device_of
from dynchain.core.reporter import current_reporter_or_none
from dynchain.core.thread_state import state
from dynchain.core.variable import Input, Variable, as_array
from dynchain.utils._dtypes import float64


def over_labels(mean: Variable, t: Input, ignore_label: int | None) -> Variable:
    """`mean`, which is taken over the labels `t` other than `ignore_label`."""
    if (reporter := current_reporter_or_none()) is not None and reporter._counts_labels and not state.interceptor:
        with on_device_of(t := as_array(t)):
            counted = array_ops.is_counted(t, -(2**62) if ignore_label is None else ignore_label, dtype=float64)
            mean._label_count = array_ops.reduce(counted, "sum", tuple(range(t.ndim)))
    return mean
