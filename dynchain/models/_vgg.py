"""The VGG networks of Simonyan and Zisserman."""

import functools
from typing import Any

import numpy

from dynchain.functions.activation._pointwise import relu
from dynchain.functions.activation._softmax import softmax
from dynchain.functions.noise._dropout import dropout
from dynchain.functions.pooling._pooling import max_pooling_2d
from dynchain.initializers import Normal
from dynchain.links.connection._convolution import Convolution2D
from dynchain.links.connection._linear import Linear
from dynchain.models._vision import Layers, Size, VisionNetwork, find_weights, prepare_image
from dynchain.utils._checks import require_choice

_MEAN_BGR = (103.939, 116.779, 123.68)
_CHANNELS = (64, 128, 256, 512, 512)
_CONVOLUTIONS = {16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def _stages(n_layers: int) -> list[list[str]]:
    """The names of the convolutions before each pooling."""
    return [[f"conv{stage}_{i + 1}" for i in range(count)] for stage, count in enumerate(_CONVOLUTIONS[n_layers], 1)]


def prepare(image: Any, size: Size = (224, 224)) -> numpy.ndarray:
    """A PIL image or an RGB array as VGG's input (3, height, width). `size` is (width, height), or None to keep it."""
    return prepare_image(image, size, _MEAN_BGR)


class VGGLayers(VisionNetwork):
    """VGG with `n_layers` of 16 or 19. Its layers are conv1_1, conv1_2, pool1, ..., pool5, fc6, fc7, fc8 and prob.

    `pretrained_model` is an .npz file, None for random weights, or 'auto' for the file in the dataset cache.
    """

    _mean_bgr = _MEAN_BGR
    _feature_layer = "fc7"

    def __init__(self, pretrained_model: Any = "auto", n_layers: int = 16) -> None:
        super().__init__()
        require_choice("VGGLayers", "n_layers", n_layers, tuple(_CONVOLUTIONS))
        weights = find_weights(pretrained_model, f"VGG_ILSVRC_{n_layers}_layers.npz")
        initial = Normal(0.01) if weights is None else 0
        self._stages = _stages(n_layers)
        with self.init_scope():
            in_channels = 3
            for channels, names in zip(_CHANNELS, _stages(16)):
                for name in names:
                    setattr(self, name, Convolution2D(in_channels, channels, 3, 1, 1, initialW=initial))
                    in_channels = channels
            self.fc6 = Linear(512 * 7 * 7, 4096, initialW=initial)
            self.fc7 = Linear(4096, 4096, initialW=initial)
            self.fc8 = Linear(4096, 1000, initialW=initial)
            # VGG19's extra convolutions come last, so that a seed gives Chainer's weights.
            for channels, names in zip(_CHANNELS, self._stages):
                for name in names[3:]:
                    setattr(self, name, Convolution2D(channels, channels, 3, 1, 1, initialW=initial))
        self._load(weights)

    @property
    def functions(self) -> Layers:
        layers = Layers()
        for stage, names in enumerate(self._stages, 1):
            layers.update((name, [self[name], relu]) for name in names)
            layers[f"pool{stage}"] = [functools.partial(max_pooling_2d, ksize=2)]
        layers.update(fc6=[self.fc6, relu, dropout], fc7=[self.fc7, relu, dropout], fc8=[self.fc8], prob=[softmax])
        return layers


class VGG16Layers(VGGLayers):
    """`VGGLayers` with 13 convolutions."""

    def __init__(self, pretrained_model: Any = "auto") -> None:
        super().__init__(pretrained_model, 16)


class VGG19Layers(VGGLayers):
    """`VGGLayers` with 16 convolutions."""

    def __init__(self, pretrained_model: Any = "auto") -> None:
        super().__init__(pretrained_model, 19)
