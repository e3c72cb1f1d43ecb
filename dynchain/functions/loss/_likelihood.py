"""Negative log-likelihoods of Bernoulli and Gaussian distributions, and the divergence that a VAE adds to them."""

import math
import numbers
from typing import Any

from dynchain.backends import cudnn, formulas
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.limits import above_minus_infinity, damped
from dynchain.backends.ir.scalar import Expr, equal, exp, expm1, maximum, not_equal, softplus, where
from dynchain.backends.ops.routes import Routes
from dynchain.core.variable import Input, Variable, as_array, as_variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._label_counts import over_labels
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._views import cast
from dynchain.functions.loss._terms import narrowed, reduced
from dynchain.functions.math._reduction import sum
from dynchain.utils._checks import (
    as_real,
    checked,
    require_choice,
    require_floating,
    require_integer,
    require_same_dtype,
    require_same_shape,
)
from dynchain.utils._dtypes import Array, accumulator, is_floating

_GRADIENT_ROUTES = Routes(formulas, formulas, "activation_declines", "==always")


def _binary_cross_entropy(logit: Expr, target: Expr) -> Expr:
    """`softplus(logit) - target * logit`, written from the nearer of the targets 0 and 1, so that nothing cancels."""
    near_one = target > 0.5
    rest = where(near_one, 1, 0) - target
    return softplus(where(near_one, -logit, logit)) + above_minus_infinity(damped(logit, rest))


@formula
def _sigmoid_cross_entropy(x: Any, t: Any) -> Any:
    counted = not_equal(t, -1)
    return where(counted, _binary_cross_entropy(where(counted, x, 0), t), 0)


@formula
def _gradient_from_sigmoid(gy: Any, y: Any, t: Any) -> Any:
    return where(not_equal(t, -1), gy * (y - t), 0)


@formula
def _counted(t: Any) -> Any:
    return not_equal(t, -1)


@formula
def _per_label(total: Any, count: Any) -> Any:
    return total / maximum(count, 1)


class _SigmoidCrossEntropy(Elementwise):
    def _evaluate(self, xs: tuple[Array, ...]) -> Array:
        self._gradient_route = _GRADIENT_ROUTES.choose(xs[0])
        return super()._evaluate(xs)

    def _derivative_node(self, formula: Formula) -> Elementwise:
        on_cudnn = self._gradient_route is cudnn and self._wanted == (0,)
        return _CudnnGradient(formula) if on_cudnn else super()._derivative_node(formula)


class _CudnnGradient(Elementwise):
    """The gradient formula of (gy, x, t), with its sigmoid from cuDNN, and differentiated as any other."""

    _route = cudnn

    def _evaluate(self, xs: tuple[Array, ...]) -> Array:
        gy, x, t = xs
        return _gradient_from_sigmoid(gy, cudnn.activation_forward(x, "sigmoid"), t)


def sigmoid_cross_entropy(x: Input, t: Input, normalize: bool = True, reduce: str = "mean") -> Variable:
    """The cross entropy between `sigmoid(x)` and targets `t` of x's shape: 0, 1, a probability, or -1 to ignore.

    `reduce='mean'` divides the sum by the number of labels that are not ignored, or without `normalize` by the batch
    size; `'no'` gives each label's loss.
    """
    require_choice("sigmoid_cross_entropy", "reduce", reduce, ("mean", "no"))
    require_floating("sigmoid_cross_entropy", x=x)
    if not (is_floating(checked(t).dtype) or t.dtype.kind == "b"):
        require_integer("sigmoid_cross_entropy", t=t)
    require_same_shape("sigmoid_cross_entropy", x=x, t=t)
    dtype = x.dtype if reduce == "no" else accumulator(x.dtype)
    targets = cast(t if is_floating(t.dtype) else as_array(t), dtype)
    losses = _SigmoidCrossEntropy(_sigmoid_cross_entropy)(cast(x, dtype), targets)
    if reduce == "no":
        return losses
    if normalize:
        mean = Elementwise(_per_label)(sum(losses), sum(Elementwise(_counted)(targets)))
        return over_labels(narrowed(mean, x.dtype), targets, -1)
    return narrowed(sum(losses) / (max(len(x), 1) if x.ndim else 1), x.dtype)


def _likelihood(term: Formula, reduce: str, **inputs: Any) -> Variable:
    """The inputs broadcast. As in arithmetic, Variables share a dtype, and plain arrays and numbers follow it."""
    require_choice(term.name, "reduce", reduce, ("sum", "mean", "no"))
    # The last input is a parameter of the distribution, so never a label of an integer dtype.
    leading = {name: x for name, x in inputs.items() if isinstance(x, Variable)} or dict([*inputs.items()][-1:])
    leading = {name: as_variable(x) for name, x in leading.items()}
    require_floating(term.name, **leading)
    require_same_dtype(term.name, **leading)
    like = next(iter(leading.values()))
    wide = accumulator(like.dtype)
    operands = [
        full_like(term.name, like, (), as_real(x), wide) if isinstance(x, numbers.Real) else cast(x, wide)
        for x in inputs.values()
    ]
    return reduced(Elementwise(term)(*operands), reduce, like.dtype)


@formula
def _bernoulli_nll(x: Any, y: Any) -> Any:
    return _binary_cross_entropy(y, x)


def bernoulli_nll(x: Input, y: Input, reduce: str = "sum") -> Variable:
    """`-log p(x)` under a Bernoulli distribution of mean `sigmoid(y)`. `reduce` is 'sum', 'mean' or 'no'."""
    return _likelihood(_bernoulli_nll, reduce, x=x, y=y)


@formula
def _gaussian_nll(x: Any, mean: Any, ln_var: Any) -> Any:
    spread = damped(exp(-ln_var), (x - mean) ** 2)
    return 0.5 * (where(equal(spread, math.inf), 0, ln_var) + math.log(2 * math.pi) + spread)


def gaussian_nll(x: Input, mean: Input, ln_var: Input, reduce: str = "sum") -> Variable:
    """`-log p(x)` under a normal distribution of variance `exp(ln_var)`. `reduce` is 'sum', 'mean' or 'no'."""
    return _likelihood(_gaussian_nll, reduce, x=x, mean=mean, ln_var=ln_var)


@formula
def _gaussian_kl_divergence(mean: Any, ln_var: Any) -> Any:
    return 0.5 * (mean**2 + (expm1(ln_var) - where(equal(ln_var, math.inf), 0, ln_var)))


def gaussian_kl_divergence(mean: Input, ln_var: Input, reduce: str = "sum") -> Variable:
    """KL(N(mean, exp(ln_var)) || N(0, 1)) for each element. `reduce` is 'sum', 'mean' or 'no'."""
    return _likelihood(_gaussian_kl_divergence, reduce, mean=mean, ln_var=ln_var)
