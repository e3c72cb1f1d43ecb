"""Cross entropy between the softmax of scores and labels, hard or soft."""

from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.array_ops import kept_shape
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, log, not_equal, where
from dynchain.backends.layout import array_module
from dynchain.configuration import config
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._detached import Detached
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._label_counts import over_labels
from dynchain.functions.activation._softmax import ROUTES, log_softmax, softmax
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math._extremes import maximum
from dynchain.functions.math._reduction import average, sum
from dynchain.utils._checks import (
    invalid,
    not_an_array,
    require_choice,
    require_floating,
    require_integer,
    require_same_dtype,
    require_same_shape,
)
from dynchain.utils._dtypes import Array, accumulator, is_floating


@formula
def _label_gradient(y: Any, g: Any, t: Any, classes: Any, ignore: Any) -> Any:
    return where(not_equal(t, ignore), g * (y - where(equal(t, classes), 1, 0)), 0)


def _loss_dtype(x: Input) -> Any:
    return x.dtype if config.autocast is None else accumulator(x.dtype)


class _SoftmaxCrossEntropy(FusedOperation):
    name = "softmax_cross_entropy"
    _lowered_by_autocast = ()

    def __init__(self, normalize: bool, ignore_label: int, reduce: str) -> None:
        self.normalize, self.ignore_label, self.reduce = normalize, ignore_label, reduce

    def compute(self, x: Array, t: Array, weights: Array = None) -> Array:
        require_floating(self.name, x=x)
        require_integer(self.name, t=t)
        if x.ndim < 2 or t.shape != x.shape[:1] + x.shape[2:] or (x.shape[1] == 0 and t.size):
            raise invalid(self.name, "x of shape (batch, classes, ...) and t of shape (batch, ...)", x=x, t=t)
        if weights is not None:
            if weights.shape != x.shape[1:2]:
                raise invalid(self.name, "class_weight with one element for each class", x=x, class_weight=weights)
            weights = array_ops.cast(weights, x.dtype)
        self.retain_inputs((0, 1))
        self._weights = weights
        self._divisor = None if self.reduce == "no" else 0 if self.normalize else len(x)
        is_lowered = config.autocast is not None and x.dtype == config.autocast and config.use_cudnn == "auto"
        self._route = ROUTES.choose(x, refuse_cudnn="cuDNN would need a float32 copy" if is_lowered else None)
        loss, self._saved = self._route.cross_entropy_forward(
            x, t, weights, self.ignore_label, self._divisor, _loss_dtype(x)
        )
        return loss

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        return self._route.cross_entropy_backward(self._saved, gys[0]), None, None

    def composed_gradient(self, wanted: Indexes, inputs: Gradients, outputs: Gradients, gys: Gradients) -> Gradients:
        x, wide = inputs[0], accumulator(inputs[0].dtype)
        t = array_ops.reshape(inputs[1].array, kept_shape(x.shape, (1,)))
        xp = array_module(t)
        g = cast(gys[0], wide)
        if self._divisor is None:
            g = reshape(g, t.shape)
        else:
            g = g / (self._divisor or xp.asarray(xp.maximum((t != self.ignore_label).sum(), 1)))
        if self._weights is not None:
            g = g * self._weights[t.clip(0, x.shape[1] - 1)]
        classes = xp.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
        gx = Elementwise(_label_gradient, self.ignore_label, integers=True)(softmax(cast(x, wide)), g, t, classes)
        return cast(gx, x.dtype), None, None


def softmax_cross_entropy(
    x: Input,
    t: Input,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Array = None,
    ignore_label: int = -1,
    reduce: str = "mean",
    enable_double_backprop: bool = False,
    soft_target_loss: str = "cross-entropy",
    *,
    label_smoothing: float = 0.0,
) -> Variable:
    """`-log_softmax(x)` at the labels `t`, for scores (batch, classes, ...) and integer labels (batch, ...).

    `reduce='mean'` divides the sum by the number of labels other than `ignore_label`, or without `normalize` by the
    batch size; `'no'` gives each label's loss. `class_weight` (classes,) scales the losses, not the divisor.
    A floating-point `t` of x's shape is a soft target, whose loss is 'cross-entropy' or 'kl-divergence'.
    `label_smoothing` spreads that share of each target evenly over all classes.
    `cache_score` and `enable_double_backprop` change nothing: every order of derivative is always there.
    """
    if reduce not in ("mean", "no"):
        require_choice("softmax_cross_entropy", "reduce", reduce, ("mean", "no"))
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"softmax_cross_entropy: label_smoothing must be in [0, 1], got {label_smoothing!r}")
    try:
        is_soft = t.ndim == x.ndim and is_floating(t.dtype)
    except AttributeError:
        raise not_an_array(t if hasattr(x, "ndim") else x) from None
    if is_soft:
        if label_smoothing and t.ndim > 1 and t.size:
            t = as_variable(t) * (1 - label_smoothing) + label_smoothing / t.shape[1]
        require_choice("softmax_cross_entropy", "soft_target_loss", soft_target_loss, _SOFT_LOSSES)
        if class_weight is not None:
            raise ValueError("softmax_cross_entropy: class_weight cannot be used with soft targets")
        losses = _soft_losses("softmax_cross_entropy", _SOFT_LOSSES[soft_target_loss], x, t)
        return cast(losses if reduce == "no" else sum(losses) / max(len(x), 1), _loss_dtype(x))
    if isinstance(class_weight, Variable):
        raise ValueError(
            "softmax_cross_entropy: class_weight takes no gradient, so it must be an array, not a Variable"
        )
    # A label that no array can hold stands for "ignore nothing".
    node = _SoftmaxCrossEntropy(normalize, -(2**62) if ignore_label is None else int(ignore_label), reduce)
    loss = node.apply((x, t) if class_weight is None else (x, t, class_weight))[0]
    if label_smoothing and x.size:
        uniform = _uniform_loss(x, t, class_weight, node)
        loss = cast(cast(loss, uniform.dtype) * (1 - label_smoothing) + uniform * label_smoothing, loss.dtype)
    return over_labels(loss, t, node.ignore_label) if normalize and reduce == "mean" else loss


@formula
def _if_counted(value: Any, is_counted: Any) -> Any:
    return where(is_counted, value, 0)


def _uniform_loss(x: Input, t: Input, class_weight: Array, node: _SoftmaxCrossEntropy) -> Variable:
    """What `node` would give if every label that it counts were all classes in equal parts."""
    wide = accumulator(x.dtype)
    counted = Detached(array_ops.is_counted, node.ignore_label, dtype=bool)(cast(t, numpy.int64))
    scores = Elementwise(_if_counted, integers=True)(cast(x, wide), reshape(counted, kept_shape(x.shape, (1,))))
    terms = -log_softmax(scores)
    if class_weight is not None:
        terms = terms * cast(reshape(class_weight, (-1, *[1] * (x.ndim - 2))), wide)
    losses = Elementwise(_if_counted, integers=True)(average(terms, 1), counted)
    if node.reduce == "no":
        return losses
    return sum(losses) / (maximum(sum(cast(counted, wide)), 1) if node.normalize else len(x))


@formula
def _cross_entropy_term(log_y: Any, t: Any) -> Any:
    # A class that is masked with -inf and has no share of the target costs nothing.
    return -t * where(equal(t, 0) & equal(log_y, -float("inf")), 0, log_y)


@formula
def _divergence_term(log_y: Any, t: Any) -> Any:
    return t * where(equal(t, 0), 0, log(where(equal(t, 0), 1, t)) - log_y)


_SOFT_LOSSES: Any = {"cross-entropy": _cross_entropy_term, "kl-divergence": _divergence_term}


def _soft_losses(operation: str, term: Any, x: Input, t: Input) -> Variable:
    require_floating(operation, x=x)
    require_same_dtype(operation, x=x, t=t)
    require_same_shape(operation, x=x, t=t)
    if x.ndim < 2:
        raise invalid(operation, "x of shape (batch, classes, ...)", x=x)
    wide = accumulator(x.dtype)
    return sum(Elementwise(term)(log_softmax(cast(x, wide)), cast(t, wide)), 1)


def dense_softmax_cross_entropy(x: Input, t: Input, reduce: str = "mean") -> Variable:
    """`-sum(t * log_softmax(x))` over axis 1, for one-hot or soft targets `t` of x's shape (batch, classes, ...).

    `reduce='mean'` averages these losses, and `'no'` returns them, as (batch, ...).
    """
    require_choice("dense_softmax_cross_entropy", "reduce", reduce, ("mean", "no"))
    losses = _soft_losses("dense_softmax_cross_entropy", _cross_entropy_term, x, t)
    if reduce == "mean":
        losses = average(losses) if losses.size else sum(losses)
    return cast(losses, _loss_dtype(x))
