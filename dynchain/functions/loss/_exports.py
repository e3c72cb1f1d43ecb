from dynchain.functions.loss._likelihood import (
    bernoulli_nll,
    gaussian_kl_divergence,
    gaussian_nll,
    sigmoid_cross_entropy,
)
from dynchain.functions.loss._regression import (
    absolute_error,
    huber_loss,
    mean_absolute_error,
    mean_squared_error,
    squared_error,
)
from dynchain.functions.loss._softmax_cross_entropy import dense_softmax_cross_entropy, softmax_cross_entropy
from dynchain.functions.loss.negative_sampling import negative_sampling

__all__ = [
    "absolute_error",
    "bernoulli_nll",
    "dense_softmax_cross_entropy",
    "gaussian_kl_divergence",
    "gaussian_nll",
    "huber_loss",
    "mean_absolute_error",
    "mean_squared_error",
    "negative_sampling",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
    "squared_error",
]
