"""Hooks that change each element of a gradient by itself."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.batching import Batch, Launch, device_number
from dynchain.backends.cuda.runtime import philox
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.scalar import maximum, minimum, sign
from dynchain.core.parameter import Parameter
from dynchain.functions._operands import as_number
from dynchain.optimizers._parameters import gather_trained
from dynchain.utils._dtypes import Array, Shape, float64


@formula
def _add_multiple(grad: Any, other: Any, rate: Any) -> Any:
    return grad + rate * other


@formula
def _add_sign(grad: Any, param: Any, rate: Any) -> Any:
    return grad + rate * sign(param)


@formula
def _clip(grad: Any, lower: Any, upper: Any) -> Any:
    return minimum(maximum(grad, lower), upper)


class _FormulaHook:
    """Replaces each gradient by `_formula(grad, [param,] *settings)`, the settings being in the gradient's units."""

    call_for_each_param = True
    timing = "pre"
    _formula: Formula
    _reads_param = True

    def _settings(self) -> tuple[float, ...]:
        raise NotImplementedError

    def __call__(self, rule: Any, param: Parameter) -> None:
        self._apply([param])

    # An optimizer calls `_call_for_all` in place of `__call__` only while the two names are one function.
    _batched_call = __call__

    def _call_for_all(self, optimizer: Any) -> None:
        self._apply(gather_trained(optimizer))

    def _apply(self, params: Iterable[Parameter]) -> None:
        batch = Batch()
        queues: dict[tuple[float | None, int], list[Any]] = {}
        for param in params:
            array, grad = param.array, param.grad
            if array is None or grad is None:
                continue
            key = scale, device = param._loss_scale, device_number(grad)
            if key not in queues:
                scalars = tuple(as_number(value, float64) * (scale or 1) for value in self._settings())
                queues[key] = batch.queue(Launch(self._formula, scalars, (0,), device))
            batch.claim(grad)
            queues[key].append((grad, array) if self._reads_param else (grad,))
        batch.run()


class WeightDecay(_FormulaHook):
    """Adds `rate * param` to each gradient: an L2 penalty."""

    name = "WeightDecay"
    _formula = _add_multiple

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def _settings(self) -> tuple[float, ...]:
        return (self.rate,)


class Lasso(_FormulaHook):
    """Adds `rate * sign(param)` to each gradient: an L1 penalty."""

    name = "Lasso"
    _formula = _add_sign

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def _settings(self) -> tuple[float, ...]:
        return (self.rate,)


class GradientHardClipping(_FormulaHook):
    """Clips each element of each gradient to [lower_bound, upper_bound]. None leaves that side open."""

    name = "GradientHardClipping"
    _formula = _clip
    _reads_param = False

    def __init__(self, lower_bound: float | None, upper_bound: float | None) -> None:
        if lower_bound is not None and upper_bound is not None and lower_bound > upper_bound:
            raise ValueError(f"GradientHardClipping: lower_bound {lower_bound!r} is above upper_bound {upper_bound!r}")
        self.lower_bound = lower_bound
        self.upper_bound = upper_bound

    def _settings(self) -> tuple[float, ...]:
        lower, upper = self.lower_bound, self.upper_bound
        return -math.inf if lower is None else lower, math.inf if upper is None else upper


def exponential_decay_noise(xp: Any, shape: Shape, dtype: Any, hook: Any, opt: Any) -> Array:
    """Normal noise of variance `hook.eta / (1 + opt.t) ** 0.55`."""
    deviation = math.sqrt(hook.eta / (1 + opt.t) ** 0.55)
    if xp is numpy:
        return numpy.random.normal(0, deviation, shape).astype(dtype)
    return array_ops.multiply(philox.draw(shape, numpy.dtype(dtype), normal=True), deviation)


class GradientNoise:
    """Adds `noise_func(xp, shape, dtype, hook, rule)` to each gradient. The default noise starts at variance `eta`."""

    name = "GradientNoise"
    call_for_each_param = True
    timing = "pre"

    def __init__(self, eta: float, noise_func: Callable[..., Array] = exponential_decay_noise) -> None:
        self.eta = eta
        self.noise_func = noise_func

    def __call__(self, rule: Any, param: Parameter) -> None:
        if (grad := param.grad) is not None and rule is not None:
            with param.device.create_context():
                noise = self.noise_func(param.xp, grad.shape, grad.dtype, self, rule)
                _add_multiple(grad, noise, param._loss_scale or 1, out=grad)

    _batched_call = __call__

    def _call_for_all(self, optimizer: Any) -> None:
        trained = set(map(id, gather_trained(optimizer)))
        for param in optimizer.target.params(False):
            if id(param) in trained:
                self(param.update_rule, param)
            elif param.requires_grad and param.xp is numpy and self.noise_func is exponential_decay_noise:
                numpy.random.normal(size=param.shape)  # Chainer draws for it too, and one seed gives both one stream.
