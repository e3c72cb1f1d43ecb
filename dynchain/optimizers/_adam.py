"""Adam and its variants."""

import math
import warnings
from typing import Any

from numpy import maximum, minimum, sqrt

from dynchain.optimizers._formula_method import FormulaMethod
from dynchain.optimizers._formula_rule import FormulaRule
from dynchain.optimizers._hyperparameter import Hyperparameter, HyperparameterProxy, optional_setting, require_setting


class _StepSize:
    hyperparam: Any
    t: int

    def _settings(self) -> Any:
        return self.hyperparam

    @property
    def alpha_t(self) -> float:
        """`alpha` with this step's bias correction."""
        if self.t == 0:
            raise RuntimeError("Adam's alpha_t is undefined before the first update; the learning rate is `alpha`")
        settings = self._settings()
        return settings.alpha * math.sqrt(1 - settings.beta2**self.t) / (1 - settings.beta1**self.t)

    @property
    def lr(self) -> float:
        """The older name of `alpha_t`. To change the learning rate, set `alpha`."""
        warnings.warn("Adam's lr is deprecated; use alpha_t", DeprecationWarning, stacklevel=2)
        return self.alpha_t

    @lr.setter
    def lr(self, value: float) -> None:
        raise AttributeError("Adam's lr follows from the step count and cannot be set; the learning rate is `alpha`")


class AdamRule(_StepSize, FormulaRule):
    """The rule of `Adam` and its variants. A subclass may define `alpha`, `alpha_t` or `lr` as a property."""

    _settings = FormulaRule._settings

    def __init__(self, parent_hyperparam: Hyperparameter | None = None, *values: Any, **named: Any) -> None:
        super().__init__(parent_hyperparam, *values, **named)
        self.initial_alpha = self.hyperparam.alpha

    @property
    def bounds(self) -> tuple[float, float]:
        """AdaBound's limits on this step's learning rate. They follow any schedule that `alpha` is on."""
        if self.t == 0:
            raise RuntimeError("AdaBound's bounds are undefined before the first update")
        final = self.hyperparam.final_lr * self.hyperparam.alpha / self.initial_alpha
        progress = self.hyperparam.gamma * self.t
        return final * (1 - 1 / (progress + 1)), final * (1 + 1 / progress)

    def _own_settings(self) -> tuple[Any, ...]:
        return (float(self.initial_alpha),)

    def initial_state(self) -> dict[str, float]:
        return {"m": 0, "v": 0, "vhat": 0} if self.hyperparam._nearest().amsgrad else {"m": 0, "v": 0}

    def scalars(self) -> dict[str, float]:
        settings = self._settings()
        scalars = {
            "alpha_t": self.alpha_t if type(self).lr is _StepSize.lr else self.lr,
            "m_rate": 1 - settings.beta1,
            "v_rate": 1 - settings.beta2,
            "eps": settings.eps,
            "eta": settings.eta,
        }
        # With `weight_decay` this is there even while a schedule has `alpha` at 0, so that the formula stays one.
        if (weight_decay := optional_setting(settings, "weight_decay", 0)) or settings.weight_decay_rate:
            scalars["decay"] = settings.weight_decay_rate + settings.alpha * weight_decay
        if settings.adabound:
            scalars["lower"], scalars["upper"] = self.bounds
        return scalars

    @staticmethod
    def formula(x: Any) -> None:
        x.m += x.m_rate * (x.grad - x.m)
        x.v += x.v_rate * (x.grad**2 - x.v)
        square = x.v
        if hasattr(x, "vhat"):
            square = x.vhat = maximum(x.vhat, x.v)
        # Numbers are multiplied with each other first, which spares NumPy passes over the arrays.
        if hasattr(x, "lower"):
            rate = x.eta * minimum(maximum(x.alpha_t / (sqrt(square) + x.eps), x.lower), x.upper)
        else:
            rate = x.eta * x.alpha_t / (sqrt(square) + x.eps)
        x.param -= rate * x.m + x.eta * x.decay * x.param if hasattr(x, "decay") else rate * x.m


class Adam(_StepSize, FormulaMethod, rule=AdamRule):
    """Adam: `param -= eta * (alpha_t * m / (sqrt(v) + eps) + weight_decay_rate * param)`.

    `m` and `v` are running means of the gradient and its square. `amsgrad` uses the largest `v` so far. `adabound`
    clips the rate between bounds that close in on `final_lr` at speed `gamma`.
    """

    alpha: float
    beta1: float
    beta2: float
    eps: float
    eta: float
    weight_decay_rate: float
    amsgrad: bool
    adabound: bool
    final_lr: float
    gamma: float

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
        amsgrad: bool = False,
        adabound: bool = False,
        final_lr: float = 0.1,
        gamma: float = 0.001,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, weight_decay_rate, amsgrad, adabound, final_lr, gamma)


class AdamW(Adam):
    """Adam with decoupled weight decay: each step takes `eta * (alpha * weight_decay + weight_decay_rate)` of a weight.

    So `weight_decay` is PyTorch's, which the learning rate scales, and `weight_decay_rate` is Chainer's.
    """

    weight_decay = HyperparameterProxy[float]("weight_decay")

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
        *,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, weight_decay_rate)
        vars(self.hyperparam)["weight_decay"] = require_setting("AdamW", "weight_decay", weight_decay)


class AMSGrad(Adam):
    """`Adam(amsgrad=True)`."""

    def __init__(
        self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08, eta: float = 1.0
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, amsgrad=True)


class AdaBound(Adam):
    """`Adam(adabound=True)`."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        final_lr: float = 0.1,
        gamma: float = 0.001,
        eps: float = 1e-08,
        eta: float = 1.0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, adabound=True, final_lr=final_lr, gamma=gamma)


class AMSBound(Adam):
    """`Adam(amsgrad=True, adabound=True)`."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        final_lr: float = 0.1,
        gamma: float = 0.001,
        eps: float = 1e-08,
        eta: float = 1.0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, amsgrad=True, adabound=True, final_lr=final_lr, gamma=gamma)
