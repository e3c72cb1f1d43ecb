"""Batch normalization by the statistics of all ranks' batches together."""

from collections.abc import Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import unless_overflowed, where
from dynchain.backends.layout import empty
from dynchain.configuration import config
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.link import Link
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.distributed.communicators._communicator import CommunicatorBase, require_communicator
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._join import separate, stack
from dynchain.functions.array._views import cast
from dynchain.functions.math import _reduction
from dynchain.functions.normalization._batch import BatchAxes, batch_axes, fixed_batch_normalization
from dynchain.functions.normalization._statistics import along, check_parameters, widened
from dynchain.links.normalization._batch import BatchNormalization
from dynchain.utils._checks import require_choice
from dynchain.utils._dtypes import Array, Shape, float64


class _SumOverRanks(FunctionNode):
    """Linear, and its own transpose."""

    label = "allreduce"

    def __init__(self, comm: CommunicatorBase, by_mpi: bool) -> None:
        self._comm, self._by_mpi = comm, by_mpi

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return (self._comm._sum(inputs[0], self._by_mpi),)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        return _SumOverRanks(self._comm, self._by_mpi).apply(grad_outputs)

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return self.backward((0,), tangents)


@formula
def _mean_and_share(total: Any, count: Any) -> Any:
    share = 1 / where(count > 0, count, 1)
    return total * share, share


@formula
def _variance(mean: Any, square: Any) -> Any:
    return unless_overflowed(square - mean * mean)


@formula
def _advanced(old_mean: Any, old_var: Any, centre: Any, rest: Any, var: Any, count: Any, decay: Any) -> Any:
    weight = where(count > 0, 1 - decay, 0)
    unbiased = var * count / where(count > 1, count - 1, 1)
    return (1 - weight) * old_mean + weight * (centre + rest), (1 - weight) * old_var + weight * unbiased


class MultiNodeBatchNormalization(BatchNormalization):
    """`L.BatchNormalization` of the ranks' batches taken as one. They may differ in size, and be empty.

    In training all ranks must call it, and its backward, together. `communication_backend` 'mpi' avoids NCCL.
    """

    def __init__(
        self,
        size: int | Shape,
        comm: CommunicatorBase,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        communication_backend: str = "auto",
    ) -> None:
        super().__init__(size, decay, eps, dtype, use_gamma, use_beta, initial_gamma, initial_beta)
        self._join(comm, communication_backend)

    def _join(self, comm: CommunicatorBase, backend: str) -> None:
        name = type(self).__name__
        require_communicator(name, comm)
        require_choice(name, "communication_backend", backend, ("auto", "mpi", "nccl")[: 2 + comm._has_nccl])
        self.comm, self._by_mpi = comm, backend == "mpi"

    def forward(self, x: Input, finetune: bool = False) -> Variable:
        """The result has the shape and dtype of `x`. `finetune` weighs all batches since `start_finetuning` equally."""
        if not config.train:
            return super().forward(x)
        name, x = type(self).__name__, as_variable(x)
        if self.avg_mean is None:
            self._initialize_params(batch_axes(name, x, 0, self.axis).parameter_shape)
        axes = batch_axes(name, x, self.avg_mean.ndim, self.axis)
        check_parameters(name, x, axes.parameter_shape, avg_mean=self.avg_mean)
        with x.device.create_context():
            wide = widened(x)
            # The moments are taken about a constant near the mean, where they do not cancel.
            centre, share, count = self._centre(wide.array, axes)
            centred = wide - along(centre, wide, axes.kept)
            sums = stack([_reduction.sum(centred, axes.reduced), _reduction.sum(centred * centred, axes.reduced)])
            rest, square = separate(_SumOverRanks(self.comm, self._by_mpi).apply((sums,))[0] * share)
            var = Elementwise(_variance)(rest, square)
            gamma, beta = (cast(each, wide.dtype) for each in self._gamma_and_beta())
            y = fixed_batch_normalization(centred, gamma, beta, rest, var, self.eps, self.axis)
            if not config.in_recomputing:
                with self._advancing(self.avg_mean, self.avg_var) as averages:
                    _advanced(*averages, centre, rest.array, var.array, count, self._decay(finetune), out=averages)
                if finetune:
                    self.N += 1
        return cast(y, x.dtype)

    def _centre(self, x: Array, axes: BatchAxes) -> tuple[Array, Array, Array]:
        """For each channel: the rounded mean, 1 / count and the count of all ranks' values. They stay on the device."""
        sums = empty(x, (2, *axes.parameter_shape), float64)
        array_ops.copy_into(sums[0, ...], array_ops.reduce(x, "sum", axes.reduced))
        array_ops.fill(sums[1, ...], x.size // max(self.avg_mean.size, 1))
        self.comm._start_sum(sums, self._by_mpi)()
        return *_mean_and_share(sums[0, ...], sums[1, ...], dtype=x.dtype), sums[1, ...]


def create_mnbn_model(link: Link, comm: CommunicatorBase, communication_backend: str = "auto") -> Any:
    """A copy of `link` in which each `L.BatchNormalization` is a `MultiNodeBatchNormalization`. Subclasses are left."""
    twin = link.copy("copy")
    part: Any
    for part in twin.links():
        if type(part) is BatchNormalization:
            part.__class__ = MultiNodeBatchNormalization
            MultiNodeBatchNormalization._join(part, comm, communication_backend)  # type: ignore[arg-type]
    return twin
