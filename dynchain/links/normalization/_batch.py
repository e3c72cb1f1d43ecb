"""Layers that normalize by the batch's statistics in training, and by their running averages otherwise."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.devices import get_device_from_array
from dynchain.backends.masters import refresh_master, rounding_error
from dynchain.configuration import config, get_dtype
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.core.saved_state import is_loading, serialize_optional
from dynchain.core.serializer import undo_on_failure
from dynchain.core.variable import Input, Variable
from dynchain.functions._on_arrays import full_like
from dynchain.functions.normalization._batch import batch_axes, batch_normalization, fixed_batch_normalization
from dynchain.functions.normalization._decorrelated import (
    decorrelated_batch_normalization,
    fixed_decorrelated_batch_normalization,
)
from dynchain.functions.normalization._renormalization import batch_renormalization
from dynchain.initializers import generate_array
from dynchain.initializers._generate import with_dtype
from dynchain.links.normalization._parameters import initialize_missing, initializer_of
from dynchain.utils._dtypes import Array, Shape, float32, is_half


class RunningStatistics(Link):
    """Base of layers with running averages: exponential ones, or while finetuning the plain mean of `N` batches."""

    avg_mean: Any
    _masters: tuple[Array, ...] = (None, None)

    def __init__(self, decay: float, eps: float) -> None:
        super().__init__()
        self.decay, self.eps, self.N = decay, eps, 0
        self.register_persistent("N")

    def start_finetuning(self) -> None:
        """Make the next call with `finetune=True` start the averages afresh."""
        self.N = 0

    def _decay(self, finetune: bool) -> float:
        return 1 - 1 / (self.N + 1) if finetune else self.decay

    @contextlib.contextmanager
    def _advancing(self, *averages: Array) -> Iterator[Sequence[Array]]:
        """The arrays to move in place of `averages`: float32 masters where those would round small steps away."""
        if not is_half(dtype := averages[0].dtype) or config.in_recomputing:
            yield averages
            return
        device = get_device_from_array(*averages)
        with device.create_context():
            if any(m is None or m.shape != average.shape for m, average in zip(self._masters, averages)):
                self._masters = tuple(array_ops.cast(average, float32) for average in averages)
            elif get_device_from_array(*self._masters) != device:
                self._masters = tuple(map(device.send, self._masters))
            for master, average in zip(self._masters, averages):
                refresh_master(master, average, *rounding_error(dtype), out=master)
            yield self._masters
            for master, average in zip(self._masters, averages):
                array_ops.copy_into(average, master)

    def serialize_carried_state(self, serializer: Any) -> None:
        super().serialize_carried_state(serializer)
        before = self._masters
        if is_loading(serializer):
            undo_on_failure(serializer, lambda: setattr(self, "_masters", before))
            self._masters = tuple(serialize_optional(serializer, f"_master_{i}", m) for i, m in enumerate(before))
        elif before[0] is not None:
            for i, master in enumerate(before):
                serializer(f"_master_{i}", master)

    def _counted(self, y: Variable) -> Variable:
        """Count the batch that gave `y`, if it entered the averages."""
        if y.size and not config.in_recomputing:
            self.N += 1
        return y


class BatchNormalization(RunningStatistics):
    """`F.batch_normalization` with parameters `gamma` and `beta`, and running averages `avg_mean` and `avg_var`.

    All four have the shape `size`. With `axis`, the axes that statistics are taken over, `size` may be left to the
    first batch. When `config.train` is off, the averages are used in place of the batch's statistics.
    """

    gamma: Any = None
    beta: Any = None
    avg_var: Any

    def __init__(
        self,
        size: int | Shape | None = None,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        axis: int | Sequence[int] | None = None,
        initial_avg_mean: Any = None,
        initial_avg_var: Any = None,
    ) -> None:
        super().__init__(decay, eps)
        if size is None and axis is None:
            raise RuntimeError(f"{type(self).__name__}: give size, or axis so that the first batch can tell the size")
        self.axis = (axis,) if isinstance(axis, int | numpy.integer) else axis
        self._dtype = dtype = get_dtype(dtype, map_mixed16=float32)
        self._initial_averages = initializer_of(initial_avg_mean, 0, dtype), initializer_of(initial_avg_var, 1, dtype)
        self.avg_mean = self.avg_var = None
        self.register_persistent("avg_mean")
        self.register_persistent("avg_var")
        with self.init_scope():
            if use_gamma:
                self.gamma = Parameter(initializer_of(initial_gamma, 1, dtype))
            if use_beta:
                self.beta = Parameter(initializer_of(initial_beta, 0, dtype))
        if size is not None:
            self._initialize_params(size)

    def _initialize_params(self, shape: Shape | int) -> None:
        self.avg_mean, self.avg_var = (
            generate_array(initializer, shape, self.xp, device=self.device) for initializer in self._initial_averages
        )
        initialize_missing(shape, self.gamma, self.beta)

    def _serialize_own_values(self, serializer: Any) -> None:
        was_lazy = self.avg_mean is None
        super()._serialize_own_values(serializer)
        for name in ("avg_mean", "avg_var") if was_lazy else ():
            if (loaded := getattr(self, name)) is not None:
                setattr(self, name, loaded.astype(self._dtype, copy=False))
        if is_loading(serializer):
            self._mark_overflow()

    def _cast_own_values(self, dtype: numpy.dtype, cast: Callable[[Any], Any]) -> None:
        before = self.avg_var
        super()._cast_own_values(dtype, cast)
        mean, var = (with_dtype(initializer, dtype) for initializer in self._initial_averages)
        self._dtype, self._initial_averages = dtype, (mean, var)
        if self.avg_var is not before and is_half(before.dtype):
            self._mark_overflow()

    def _mark_overflow(self) -> None:
        """An infinite variance, as a float16 link may leave, becomes NaN. In float32 it would give beta."""
        if (var := self.avg_var) is not None and not is_half(var.dtype):
            with get_device_from_array(var).create_context():
                array_ops.overflow_as_nan(var, out=var)

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        shape = None if self.avg_mean is None else self.avg_mean.shape
        yield "size", shape[0] if shape is not None and len(shape) == 1 else shape
        yield from {"decay": self.decay, "eps": self.eps, "dtype": self._dtype}.items()
        yield from {"use_gamma": self.gamma is not None, "use_beta": self.beta is not None}.items()

    def _gamma_and_beta(self) -> tuple[Input, Input]:
        like = self.avg_mean
        return (
            full_like("batch_normalization", like, like.shape, 1, like.dtype) if self.gamma is None else self.gamma,
            full_like("batch_normalization", like, like.shape, 0, like.dtype) if self.beta is None else self.beta,
        )

    def forward(self, x: Input, *, finetune: bool = False) -> Variable:
        """The result has the shape and dtype of `x`. `finetune` weighs all batches since `start_finetuning` equally."""
        if (mean := self.avg_mean) is None:
            self._initialize_params(batch_axes(type(self).__name__, x, 0, self.axis).parameter_shape)
            mean = self.avg_mean
        gamma, beta, var, eps, axis = self.gamma, self.beta, self.avg_var, self.eps, self.axis
        if gamma is None or beta is None:
            gamma, beta = self._gamma_and_beta()
        if not config.train:
            return fixed_batch_normalization(x, gamma, beta, mean, var, eps, axis)
        decay = self._decay(finetune)
        if mean.itemsize > 2:  # The usual case does without the cost of a context manager.
            y = batch_normalization(x, gamma, beta, eps=eps, running_mean=mean, running_var=var, decay=decay, axis=axis)
        else:
            with self._advancing(mean, var) as (m, v):
                y = batch_normalization(x, gamma, beta, eps=eps, running_mean=m, running_var=v, decay=decay, axis=axis)
        return self._counted(y) if finetune else y


class BatchRenormalization(BatchNormalization):
    """`BatchNormalization` that trains with `F.batch_renormalization`. The default limits make no correction."""

    _corrected_towards: tuple[Any, Any] | None = None

    def __init__(
        self,
        size: int | Shape,
        rmax: float = 1,
        dmax: float = 0,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        initial_avg_mean: Any = None,
        initial_avg_var: Any = None,
    ) -> None:
        parameters = use_gamma, use_beta, initial_gamma, initial_beta
        super().__init__(size, decay, eps, dtype, *parameters, None, initial_avg_mean, initial_avg_var)
        self.rmax, self.dmax = rmax, dmax

    def forward(self, x: Input, finetune: bool = False) -> Variable:
        """As `BatchNormalization.forward`."""
        if not config.train:
            return super().forward(x)
        gamma, beta = self._gamma_and_beta()
        with self._advancing(self.avg_mean, self.avg_var) as (mean, var):
            if not config.in_recomputing:
                self._corrected_towards = mean.copy(), var.copy()
            elif self._corrected_towards is not None:
                # The first run has moved the averages since it used them. This serves recomputation outside F.forget.
                mean, var = self._corrected_towards
            y = batch_renormalization(
                x, gamma, beta, self.rmax, self.dmax, self.eps, mean, var, self._decay(finetune), True
            )
        return self._counted(y) if finetune else y


class DecorrelatedBatchNormalization(RunningStatistics):
    """`F.decorrelated_batch_normalization` of `size` channels, with running averages `avg_mean` and `avg_projection`.

    When `config.train` is off, the averages are used in place of the batch's statistics. It has no parameters.
    """

    def __init__(
        self, size: int, groups: int = 16, decay: float = 0.9, eps: float = 2e-5, dtype: Any = numpy.float32
    ) -> None:
        super().__init__(decay, eps)
        if groups < 1 or size % groups:
            raise ValueError(f"{type(self).__name__}: groups must be a positive divisor of size {size}, got {groups}")
        self.groups, dtype = groups, get_dtype(dtype, map_mixed16=float32)
        self.avg_mean = numpy.zeros((groups, size // groups), dtype)
        self.avg_projection = numpy.tile(numpy.eye(size // groups, dtype=dtype), (groups, 1, 1))
        self.register_persistent("avg_mean")
        self.register_persistent("avg_projection")

    def forward(self, x: Input, *, finetune: bool = False) -> Variable:
        """`x` and the result are (batch, size, ...). `finetune` is as in `BatchNormalization`."""
        mean, projection = self.avg_mean, self.avg_projection
        if not config.train:
            return fixed_decorrelated_batch_normalization(x, mean, projection, self.groups)
        with self._advancing(mean, projection) as (mean, projection):
            running: Any = {"running_mean": mean, "running_projection": projection, "decay": self._decay(finetune)}
            y = decorrelated_batch_normalization(x, groups=self.groups, eps=self.eps, **running)
        return self._counted(y) if finetune else y
