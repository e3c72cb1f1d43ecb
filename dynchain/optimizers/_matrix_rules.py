"""Optimizers whose step depends on a parameter's rows and columns, and not on each element alone."""

import math
import types
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy

from dynchain.backends import array_ops
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.scalar import equal, inverse_deviation, maximum, sqrt, unless_overflowed, where
from dynchain.core.parameter import Parameter
from dynchain.optimizers._formula_method import FormulaMethod
from dynchain.optimizers._formula_rule import FormulaRule, build_formula
from dynchain.optimizers._update_rule import UpdateRule
from dynchain.utils._checks import as_integer
from dynchain.utils._dtypes import Array, Shape, accumulator, as_dtype, is_floating


class _DirectedRule(FormulaRule):
    """A rule whose formula also reads `x.direction`, which `_direction` computes from whole arrays.

    That gets the scalars as the formula does, which in a compiled step are on the device.
    """

    is_elementwise = False

    def _direction(self, x: Any) -> Array:
        """`x` has the arrays and the scalars, and `checks`. `x.grad` is unscaled, and at least float32."""
        raise NotImplementedError

    def _formula_state(self) -> tuple[str, ...]:
        """The part of the state that the formula updates."""
        return ()

    def _program(self, names: tuple[str, ...], scalars: tuple[str, ...], *rest: Any) -> tuple[Any, tuple[int, ...]]:
        last, writes = build_formula(self.formula, type(self).__name__, self._formula_state(), scalars, *rest, True)
        return _TwoStages(self, names, scalars, last), writes


class _TwoStages:
    """Stands for a `Formula` in a launch."""

    def __init__(self, rule: _DirectedRule, state: tuple[str, ...], scalars: tuple[str, ...], last: Formula) -> None:
        self._rule, self._arrays, self._scalars, self._last = rule, ("param", "grad", *state), scalars, last

    def update_many(self, groups: Sequence[Sequence[Array]], scalars: Sequence[Any], writes: tuple[int, ...]) -> None:
        named, full = dict(zip(self._scalars, scalars), checks=scalars[len(self._scalars) :]), []
        for group in [group for group in groups if group[0].size]:
            x = types.SimpleNamespace(**dict(zip(self._arrays, group)), **named)
            wide = accumulator(x.grad.dtype)
            x.grad = array_ops.multiply(x.grad, x.unscale, dtype=wide) if "unscale" in named else x.grad
            x.grad = array_ops.cast(x.grad, wide)
            state, master = [getattr(x, name) for name in self._rule._formula_state()], group[len(self._arrays) :]
            full.append((*group[:2], *state, *master, array_ops.dense(self._rule._direction(x))))
        self._last.update_many(full, scalars, writes)


@formula
def _square(x: Any) -> Any:
    return x * x


def _mean_square(x: Array, axes: Shape | None = None) -> Array:
    axes = tuple(range(x.ndim)) if axes is None else axes
    scale = 1 / math.prod([x.shape[i] for i in axes])
    return array_ops.reduce(_square(x, dtype=accumulator(x.dtype)), "sum", axes, len(axes) < x.ndim, scale=scale)


@formula
def _look_ahead(m: Any, grad: Any, momentum: Any, nesterov: Any) -> Any:
    mean = grad + momentum * (m - grad)
    return mean + nesterov * (1 - momentum) * (grad - mean)


@formula
def _to_unit_norm(x: Any, mean_square: Any, size: Any) -> Any:
    return x / maximum(sqrt(unless_overflowed(mean_square * size)), 1e-7)


@formula
def _combined(a: Any, b: Any, a_weight: Any, b_weight: Any) -> Any:
    return a * a_weight + b * b_weight


@formula
def _adam_direction(m: Any, v: Any, grad: Any, momentum: Any, beta2: Any, m_unbias: Any, v_unbias: Any) -> Any:
    mean, square = grad + momentum * (m - grad), grad * grad + beta2 * (v - grad * grad)
    return mean * m_unbias / (sqrt(square * v_unbias) + 1e-8)


class MuonRule(_DirectedRule):
    """The rule of `Muon`."""

    steps = 5
    dtype: Any = None
    _shape: Shape = ()
    _is_matrix = False
    _COEFFICIENTS: ClassVar = (3.4445, -4.775, 2.0315)  # Steep at 0, and so only near 1 in the end.

    def initial_state(self) -> dict[str, float]:
        return {"m": 0, "v": 0}

    def _orthogonalizes(self, shape: Shape) -> bool:
        return len(shape) > 1 and bool(self.hyperparam.orthogonalize)

    def _state_shape(self, name: str, shape: Shape) -> Shape:
        return () if name == "v" and self._orthogonalizes(shape) else shape

    def _prepare_state(self, param: Parameter) -> None:
        self._shape, self._is_matrix = param.shape, self._orthogonalizes(param.shape)
        super()._prepare_state(param)

    def _own_settings(self) -> tuple[Any, ...]:
        return self._is_matrix, len(self._shape) > 1, self.steps, self.dtype

    def _formula_state(self) -> tuple[str, ...]:
        return ("m",) if self._is_matrix else ("m", "v")

    def scalars(self) -> dict[str, float]:
        settings = self._settings()
        if self._is_matrix != self._orthogonalizes(self._shape):
            raise ValueError("Muon: orthogonalize cannot change once a parameter has been updated")
        shared = {"momentum": settings.momentum, "weight_decay": settings.weight_decay}
        if self._is_matrix:
            return shared | {"lr": settings.lr, "nesterov": bool(settings.nesterov)}
        unbias = {"m_unbias": 1 / (1 - settings.momentum**self.t), "v_unbias": 1 / (1 - settings.beta2**self.t)}
        return shared | unbias | {"lr": settings.lr * settings.adam_ratio, "beta2": settings.beta2}

    def _direction(self, x: Any) -> Array:
        if not self._is_matrix:
            return _adam_direction(x.m, x.v, x.grad, x.momentum, x.beta2, x.m_unbias, x.v_unbias)
        rows, columns = len(x.m), x.m.size // len(x.m)
        ahead = array_ops.reshape(_look_ahead(x.m, x.grad, x.momentum, x.nesterov), (rows, columns))
        matrix = _to_unit_norm(ahead, _mean_square(ahead), float(ahead.size), dtype=self.dtype)
        matrix = matrix.T if rows > columns else matrix  # The Gram matrix is then the smaller of the two.
        a, b, c = self._COEFFICIENTS
        for _ in range(self.steps):
            gram = array_ops.matmul(matrix, matrix.T)
            polynomial = _combined(gram, array_ops.matmul(gram, gram), b, c)
            matrix = _combined(array_ops.matmul(polynomial, matrix), matrix, 1.0, a)
        matrix = array_ops.multiply(matrix.T if rows > columns else matrix, math.sqrt(max(1, rows / columns)))
        return array_ops.reshape(matrix, x.m.shape)

    @staticmethod
    def formula(x: Any) -> None:
        x.m = x.grad + x.momentum * (x.m - x.grad)
        if hasattr(x, "v"):
            x.v = x.grad**2 + x.beta2 * (x.v - x.grad**2)
        x.param -= x.lr * (x.direction + x.weight_decay * x.param)


class Muon(FormulaMethod, rule=MuonRule):
    """Momentum whose step is made nearly orthogonal by `steps` Newton-Schulz iterations, in `dtype` if that is given.

    A weight counts as a matrix (len(W), rest), and its step is scaled by `sqrt(max(1, rows / columns))`. Vectors, and
    parameters for which `orthogonalize` is False, as it should be for embeddings and the last layer, take AdamW's step,
    with the rate `lr * adam_ratio` and the decays `momentum` and `beta2`. `weight_decay` is multiplied by the rate.
    """

    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool
    orthogonalize: bool
    adam_ratio: float
    beta2: float

    def __init__(
        self,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0,
        nesterov: bool = True,
        orthogonalize: bool = True,
        adam_ratio: float = 0.05,
        beta2: float = 0.999,
        *,
        steps: int = 5,
        dtype: Any = None,
    ) -> None:
        super().__init__(lr, momentum, weight_decay, nesterov, orthogonalize, adam_ratio, beta2)
        if as_integer("Muon", "steps", steps) < 0:
            raise ValueError(f"Muon: steps must not be negative, got {steps}")
        if dtype is not None and not is_floating(dtype := as_dtype(dtype)):
            raise ValueError(f"Muon: dtype must be a floating-point dtype, got {dtype}")
        self._iteration = {"steps": steps, "dtype": dtype}

    def create_update_rule(self) -> UpdateRule:
        rule = super().create_update_rule()
        vars(rule).update(self._iteration)
        return rule


@formula
def _moved_towards(mean: Any, value: Any, rate: Any, skip: Any, overflow: Any) -> Any:
    return where(equal(skip, 0) & equal(overflow, 0), mean + rate * (value - mean), mean)


@formula
def _over_factored_root(grad: Any, row: Any, column: Any, row_mean: Any, least: Any) -> Any:
    return grad * inverse_deviation(maximum(row / maximum(row_mean, least) * column, least * least))


@formula
def _over_root(grad: Any, square: Any, least: Any) -> Any:
    return grad * inverse_deviation(maximum(square, least * least))


@formula
def _sized(step: Any, step_square: Any, param_square: Any, threshold: Any, least_scale: Any) -> Any:
    return step * (maximum(sqrt(param_square), least_scale) / maximum(sqrt(step_square) / threshold, 1))


class AdafactorRule(_DirectedRule):
    """The rule of `Adafactor`. A vector has all its mean squares in `row`."""

    def initial_state(self) -> dict[str, float]:
        return {"row": 0, "column": 0}

    def _state_shape(self, name: str, shape: Shape) -> Shape:
        if len(shape) < 2:
            return shape if name == "row" else ()
        return (*shape[:-1], 1) if name == "row" else (*shape[:-2], 1, shape[-1])

    def scalars(self) -> dict[str, float]:
        settings = self._settings()
        return {
            "rate": self.t**settings.beta2_decay,
            "step_size": min(settings.lr, self.t**-0.5),
            "decay": settings.lr * settings.weight_decay,
            "threshold": settings.clip_threshold,
            "least_scale": settings.min_scale,
        }

    def _direction(self, x: Any) -> Array:
        ndim, least, checks = x.grad.ndim, float(numpy.finfo(x.grad.dtype).eps), (*x.checks, 0.0, 0.0)[:2]
        if ndim < 2:
            step = _over_root(x.grad, _moved_towards(x.row, _square(x.grad), x.rate, *checks, out=x.row), least)
        else:
            _moved_towards(x.row, _mean_square(x.grad, (ndim - 1,)), x.rate, *checks, out=x.row)
            _moved_towards(x.column, _mean_square(x.grad, (ndim - 2,)), x.rate, *checks, out=x.column)
            row_mean = array_ops.reduce(x.row, "sum", (ndim - 2,), True, scale=1 / x.row.shape[-2])
            step = _over_factored_root(x.grad, x.row, x.column, row_mean, least)
        return _sized(step, _mean_square(step), _mean_square(x.param), x.threshold, x.least_scale)

    @staticmethod
    def formula(x: Any) -> None:
        x.param -= x.step_size * x.direction + x.decay * x.param


class Adafactor(FormulaMethod, rule=AdafactorRule):
    """Like RMSprop, but it keeps the mean squares of a matrix only by row and by column, over the last two axes.

    They move at the rate `t ** beta2_decay`. A step's root mean square is clipped to `clip_threshold`, and multiplied
    by `min(lr, t ** -0.5)` and by the parameter's own, or by `min_scale` if that is more. `lr` scales `weight_decay`.
    """

    lr: float
    beta2_decay: float
    clip_threshold: float
    min_scale: float
    weight_decay: float

    def __init__(
        self,
        lr: float = 0.01,
        beta2_decay: float = -0.8,
        clip_threshold: float = 1.0,
        min_scale: float = 0.001,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(lr, beta2_decay, clip_threshold, min_scale, weight_decay)
