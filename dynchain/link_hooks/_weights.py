"""Hooks that put a normalised weight in the place of a link's own while the link runs."""

from typing import Any, NoReturn

import numpy

from dynchain.backends import array_ops
from dynchain.backends.devices import CPU
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import sqrt, unless_overflowed
from dynchain.configuration import config, no_backprop_mode
from dynchain.core.link_hook import LinkHook
from dynchain.core.parameter import Parameter
from dynchain.core.variable import Variable
from dynchain.functions._first_run import as_in_first_run
from dynchain.functions.array._views import cast
from dynchain.functions.math import _reduction
from dynchain.functions.normalization._statistics import inverse_deviation
from dynchain.initializers import NaN
from dynchain.utils._dtypes import Array, accumulator, float64


@formula
def _shrink(x: Any, squared_norm: Any, eps: Any) -> Any:
    return x / (sqrt(unless_overflowed(squared_norm)) + eps)


def _unit_vector(x: Array, eps: float) -> Array:
    return _shrink(x, array_ops.reduce(array_ops.multiply(x, x), "sum", (0, 1)), eps)


class _WeightHook(LinkHook):
    weight_name: str

    def __enter__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} belongs to one link: attach it with link.add_hook")

    def added(self, link: Any) -> None:
        if not hasattr(link, self.weight_name):
            raise ValueError(f"{type(self).__name__}: {type(link).__name__} has no weight named {self.weight_name!r}")

    def _replacement(self, link: Any) -> Variable:
        raise NotImplementedError

    def forward_preprocess(self, cb_args: Any) -> None:
        link = cb_args.link
        if getattr(link, self.weight_name).array is None:
            with no_backprop_mode():  # Only the link knows how its weight's shape follows from the input.
                link.forward(*cb_args.args, **cb_args.kwargs)
        weight = getattr(link, self.weight_name)
        with weight.device.create_context():
            replacement = self._replacement(link)
        # The link keeps the original, as several hooks may replace one weight in turn.
        vars(link).setdefault(f"_original_{self.weight_name}", weight)
        setattr(link, self.weight_name, replacement)

    def forward_postprocess(self, cb_args: Any) -> None:
        if (original := vars(cb_args.link).pop(f"_original_{self.weight_name}", None)) is not None:
            setattr(cb_args.link, self.weight_name, original)

    def _forward_failed(self, args: Any) -> None:
        self.forward_postprocess(args)


class WeightStandardization(_WeightHook):
    """Gives each slice `W[i]` of a weight (out, ...) mean 0 and variance 1: `(W - mean) / sqrt(variance + eps)`."""

    name = "WeightStandardization"

    def __init__(self, *, eps: float = 1e-05, weight_name: str = "W", name: str | None = None) -> None:
        self.eps = eps
        self.weight_name = weight_name
        if name is not None:
            self.name = name

    def _replacement(self, link: Any) -> Variable:
        weight = getattr(link, self.weight_name)
        rows = cast(weight, accumulator(weight.dtype)).reshape(len(weight), -1)
        centred = rows - _reduction.average(rows, 1, keepdims=True)
        variance = _reduction.average(centred * centred, 1, keepdims=True)
        return cast((centred * inverse_deviation(variance + self.eps)).reshape(weight.shape), weight.dtype)


class SpectralNormalization(_WeightHook):
    """Divides a weight, seen as a matrix (out, everything else), by its largest singular value.

    That is estimated by `n_power_iteration` rounds from the link's persistent vector `W_u` (out,), which advances in
    train mode. The result is multiplied by `factor`, and with `use_gamma` by a new scalar parameter `gamma`.
    """

    name = "SpectralNormalization"
    axis = 0

    def __init__(
        self,
        n_power_iteration: int = 1,
        eps: float = 1e-06,
        use_gamma: bool = False,
        factor: float | None = None,
        weight_name: str = "W",
        name: str | None = None,
    ) -> None:
        if n_power_iteration < 1:
            raise ValueError(f"SpectralNormalization: n_power_iteration must be at least 1, got {n_power_iteration}")
        self.n_power_iteration = n_power_iteration
        self.eps = eps
        self.use_gamma = use_gamma
        self.factor = factor
        self.weight_name = weight_name
        self.vector_name = f"{weight_name}_u"
        if name is not None:
            self.name = name

    def added(self, link: Any) -> None:
        super().added(link)
        if any(base.__name__ in ("Deconvolution2D", "DeconvolutionND") for base in type(link).__mro__):
            self.axis = 1
        weight = getattr(link, self.weight_name)
        # Both exist before a lazy weight has its shape, so that an optimizer and a load can find them.
        link.add_persistent(self.vector_name, None)
        if self.use_gamma:
            with link.init_scope():
                link.gamma = Parameter(NaN(weight.dtype))
            link.gamma.to_device(weight.device)
        if weight.array is not None:
            self._initialize(link)

    def deleted(self, link: Any) -> None:
        delattr(link, self.vector_name)
        if self.use_gamma:
            del link.gamma

    def _initialize(self, link: Any) -> None:
        weight = getattr(link, self.weight_name)
        start = numpy.random.normal(size=weight.shape[self.axis]).astype(weight.dtype)
        setattr(link, self.vector_name, weight.device.send(start))
        if self.use_gamma:
            link.gamma.initialize(())
            largest = numpy.linalg.norm(self.reshape_W(CPU.send(weight.array).astype(float64)), 2)
            array_ops.fill(link.gamma.array, float(largest))

    def reshape_W(self, W: Any) -> Any:
        """`W` as a matrix with a row for each output channel."""
        order = (self.axis, *(axis for axis in range(W.ndim) if axis != self.axis))
        return (W.transpose(order) if self.axis else W).reshape(W.shape[self.axis], -1)

    def normalize_weight(self, link: Any) -> Variable:
        """The normalised weight, which is differentiable in the link's own."""
        if getattr(link, self.vector_name) is None:
            self._initialize(link)
        weight, stored = getattr(link, self.weight_name), getattr(link, self.vector_name)
        wide = cast(weight, accumulator(weight.dtype))
        matrix = self.reshape_W(wide)
        u = array_ops.cast(as_in_first_run(stored), wide.dtype).reshape(1, -1)
        for _ in range(self.n_power_iteration):
            v = _unit_vector(array_ops.matmul(u, matrix.array), self.eps)
            u = _unit_vector(array_ops.matmul(v, matrix.array.T), self.eps)
        if config.train and not config.in_recomputing:
            array_ops.copy_into(stored, u.reshape(-1))
        normalised = wide / _reduction.sum((matrix @ v.T) * u.T)
        if self.factor is not None:
            normalised *= self.factor
        if self.use_gamma:
            normalised *= cast(link.gamma, wide.dtype)
        return cast(normalised, weight.dtype)

    def _replacement(self, link: Any) -> Variable:
        return self.normalize_weight(link)
