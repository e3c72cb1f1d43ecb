"""ImageNet networks that take Chainer's .npz files. Each is also offered in `dynchain.links`."""

from dynchain.models._googlenet import GoogLeNet
from dynchain.models._resnet import ResNet50Layers, ResNet101Layers, ResNet152Layers, ResNetLayers
from dynchain.models._vgg import VGG16Layers, VGG19Layers, VGGLayers

__all__ = [
    "GoogLeNet",
    "ResNet50Layers",
    "ResNet101Layers",
    "ResNet152Layers",
    "ResNetLayers",
    "VGG16Layers",
    "VGG19Layers",
    "VGGLayers",
]
