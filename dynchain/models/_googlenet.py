"""GoogLeNet, of Szegedy and others, as Caffe's model zoo has it."""

from functools import partial
from typing import Any

import numpy

from dynchain.functions.activation._pointwise import relu
from dynchain.functions.activation._softmax import softmax
from dynchain.functions.noise._dropout import dropout
from dynchain.functions.normalization._by_norm import local_response_normalization
from dynchain.functions.pooling._pooling import average_pooling_2d, max_pooling_2d
from dynchain.initializers import LeCunUniform
from dynchain.links.connection._convolution import Convolution2D
from dynchain.links.connection._inception import Inception
from dynchain.links.connection._linear import Linear
from dynchain.models._vision import Layers, Size, VisionNetwork, find_weights, prepare_image

_MEAN_BGR = (104.0, 117.0, 123.0)
# Input channels; 1x1; projection and 3x3; projection and 5x5; projection after pooling.
_INCEPTIONS = {
    "3a": (192, 64, 96, 128, 16, 32, 32),
    "3b": (256, 128, 128, 192, 32, 96, 64),
    "4a": (480, 192, 96, 208, 16, 48, 64),
    "4b": (512, 160, 112, 224, 24, 64, 64),
    "4c": (512, 128, 128, 256, 24, 64, 64),
    "4d": (512, 112, 144, 288, 32, 64, 64),
    "4e": (528, 256, 160, 320, 32, 128, 128),
    "5a": (832, 256, 160, 320, 32, 128, 128),
    "5b": (832, 384, 192, 384, 48, 128, 128),
}

_halve = partial(max_pooling_2d, ksize=3, stride=2)
_normalize = partial(local_response_normalization, n=5, k=1, alpha=2e-5)


def prepare(image: Any, size: Size = (224, 224)) -> numpy.ndarray:
    """A PIL image or an RGB array as GoogLeNet's input (3, height, width). `size` is (width, height), or None."""
    return prepare_image(image, size, _MEAN_BGR)


class GoogLeNet(VisionNetwork):
    """GoogLeNet. Its logits are the layer loss3_fc, and those of its auxiliary classifiers loss1_fc2 and loss2_fc2.

    `pretrained_model` is an .npz file, None for random weights, or 'auto' for the file in the dataset cache.
    """

    _mean_bgr = _MEAN_BGR
    _feature_layer = "pool5"
    _side_layers = {"loss1_fc2": "inception_4a", "loss2_fc2": "inception_4d"}

    def __init__(self, pretrained_model: Any = "auto") -> None:
        super().__init__()
        weights = find_weights(pretrained_model, "bvlc_googlenet.npz")
        initial = LeCunUniform() if weights is None else 0
        with self.init_scope():
            self.conv1 = Convolution2D(3, 64, 7, 2, 3, initialW=initial)
            self.conv2_reduce = Convolution2D(64, 64, 1, initialW=initial)
            self.conv2 = Convolution2D(64, 192, 3, 1, 1, initialW=initial)
            for name, channels in _INCEPTIONS.items():
                setattr(self, f"inc{name}", Inception(*channels, conv_init=None if weights is None else 0))
            self.loss3_fc = Linear(1024, 1000, initialW=initial)
            for head, in_channels in (("loss1", 512), ("loss2", 528)):
                setattr(self, f"{head}_conv", Convolution2D(in_channels, 128, 1, initialW=initial))
                setattr(self, f"{head}_fc1", Linear(128 * 4 * 4, 1024, initialW=initial))
                setattr(self, f"{head}_fc2", Linear(1024, 1000, initialW=initial))
        self._load(weights)

    @property
    def functions(self) -> Layers:
        layers = Layers(conv1=[self.conv1, relu], pool1=[_halve, _normalize])
        layers.update(conv2_reduce=[self.conv2_reduce, relu], conv2=[self.conv2, relu, _normalize])
        for stage in (3, 4, 5):
            layers[f"pool{stage - 1}"] = [_halve]
            layers.update((f"inception_{name}", [self[f"inc{name}"]]) for name in _INCEPTIONS if name[0] == str(stage))
        layers["pool5"] = [partial(average_pooling_2d, ksize=7, stride=1)]
        layers.update(loss3_fc=[partial(dropout, ratio=0.4), self.loss3_fc], prob=[softmax])
        for head in ("loss1", "loss2"):
            conv, fc1, fc2 = (self[f"{head}_{part}"] for part in ("conv", "fc1", "fc2"))
            layers[f"{head}_fc2"] = [partial(average_pooling_2d, ksize=5, stride=3), conv, relu, fc1, relu, fc2]
        return layers
