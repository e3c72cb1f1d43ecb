"""Drawing from a discrete distribution in constant time, by Walker's alias method."""

from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import philox
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load
from dynchain.backends.layout import array_module
from dynchain.core.device_resident import DeviceResident, DeviceResidentsVisitor
from dynchain.utils._dtypes import Array

Size = int | Sequence[int]


def _checked_weights(probs: Any) -> numpy.ndarray:
    weights = numpy.asarray(probs.get() if hasattr(probs, "__cuda_array_interface__") else probs, float)
    if weights.ndim != 1 or not 0 < len(weights) < 2**31:
        raise ValueError(f"WalkerAlias: probs must be a sequence of 1 to 2**31 - 1 numbers, got shape {weights.shape}")
    if (unusable := weights[~(numpy.isfinite(weights) & (weights >= 0))]).size:
        raise ValueError(f"WalkerAlias: probs must be finite and not negative, got {unusable[0]}")
    if not weights.any():
        raise ValueError("WalkerAlias: probs must not all be 0")
    return weights / weights.max()


def _table(weights: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Each outcome owns a slot of height 1. In one pass from the rarest up, what overflows tops up earlier slots."""
    owners = weights.argsort(kind="stable")
    heights = (weights[owners] * (len(weights) / weights.sum())).tolist()
    donors: list[int] = []
    full = 0
    for slot, height in enumerate(heights):
        while height > 1 and full < slot:
            height -= 1 - heights[full]
            donors.append(slot)
            full += 1
        heights[slot] = height
    # What is left is 1 but for rounding.
    heights[full:] = [1] * (len(heights) - full)
    aliases = numpy.concatenate((owners[donors], owners[full:]))
    return numpy.array(heights, numpy.float32), numpy.stack((owners, aliases), 1).astype(numpy.int32).ravel()


class WalkerAlias(DeviceResident):
    """Draws integers in [0, len(probs)) in proportion to `probs`, which need not sum to 1.

    A draw picks a slot i, and gives `values[2 * i]` with probability `threshold[i]`, otherwise `values[2 * i + 1]`.
    """

    def __init__(self, probs: Sequence[float] | Array) -> None:
        super().__init__()
        self.threshold, self.values = _table(_checked_weights(probs))

    @property
    def use_gpu(self) -> bool:
        """Whether the table is on a GPU."""
        return on_gpu(self.threshold)

    def device_resident_accept(self, visitor: DeviceResidentsVisitor) -> None:
        super().device_resident_accept(visitor)
        self.threshold, self.values = visitor.visit_array(self.threshold), visitor.visit_array(self.values)

    def sample(self, shape: Size) -> Array:
        """An int32 array of independent draws, on the sampler's device."""
        if self.use_gpu:
            return self.sample_gpu(shape)
        position = numpy.asarray(numpy.random.random(shape) * len(self.threshold))
        slot = position.astype(numpy.intp)
        return numpy.asarray(self.values[2 * slot + (position - slot >= self.threshold[slot])])

    def sample_xp(self, xp: Any, shape: Size) -> Array:
        """`sample`, where `xp` is the array module of the sampler's device."""
        if xp is not array_module(self.threshold):
            raise ValueError(f"WalkerAlias: cannot sample with {xp.__name__}, as the table is on {self.device}")
        return self.sample(shape)

    def sample_gpu(self, shape: Size) -> Array:
        """`sample`, for a sampler that is on a GPU."""
        if not self.use_gpu:
            raise ValueError("WalkerAlias: sample_gpu needs the table on a GPU; call to_device first")
        with self.device.create_context():
            samples = runtime.empty(shape, numpy.int32)
            table = self.threshold, self.values, len(self.threshold)
            load("arrays/alias.cu").sample_alias(
                blocks(samples.size), THREADS, philox.next_key(), *table, samples, samples.size
            )
        return samples
