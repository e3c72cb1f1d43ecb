"""Hashable descriptions of structured operations, which every route takes alike."""

from typing import NamedTuple

from dynchain.utils._dtypes import Array, Shape
from dynchain.utils._geometry import Window

_GATES = {"relu": 1, "tanh": 1, "gru": 3, "lstm": 4}


class ConvolutionSpec(NamedTuple):
    """A convolution of x (batch, in_channels, *window.in_size) with W (out_channels, in_channels / groups,
    *window.ksize), giving y (batch, out_channels, *window.out_size)."""

    window: Window
    groups: int = 1
    tensor_core: bool = False
    """Whether tensor cores may be used, which for float32 means TF32."""

    def result_shape(self, transposed: bool, batch: int, W_shape: Shape) -> Shape:
        """That of y, or if `transposed` that of x."""
        if transposed:
            return (batch, W_shape[1] * self.groups, *self.window.in_size)
        return (batch, W_shape[0], *self.window.out_size)


class RNNSpec(NamedTuple):
    """A stack of recurrent layers over packed sequences: the rows of step 0, then those of step 1, and so on."""

    mode: str
    """'relu', 'tanh', 'gru' or 'lstm'."""
    layers: int
    directions: int
    hidden_size: int
    dropout: float
    """The ratio dropped between layers."""
    batch_sizes: Shape
    """The number of rows in each step, never rising."""
    tensor_core: bool = False
    """Whether tensor cores may be used, which for float32 means TF32."""

    @property
    def gates(self) -> int:
        """Each layer and direction has this many matrices for its input, then as many for its state."""
        return _GATES[self.mode]


class PoolingState(NamedTuple):
    """What pooling's forward pass leaves for its backward pass."""

    order: Shape | None
    """The input's layout: channels-last, or None for C order."""
    winners: Array = None
    """For each window of max pooling, which of its cells won, counted in C order. cuDNN does not say."""
