"""What tests/oracle/record_models.py also runs under real Chainer, in Python 3.8."""

import zlib

import numpy

# The class, its arguments after `pretrained_model`, and the size of the image.
NETWORKS = [
    ("GoogLeNet", (), 224),
    ("ResNet50Layers", (), 64),
    ("ResNet50Layers", (True,), 64),
    ("ResNet101Layers", (), 32),
    ("ResNet152Layers", (), 32),
    ("VGG16Layers", (), 224),
    ("VGG19Layers", (), 224),
]


def image(*shape):
    return numpy.random.RandomState(0).randint(0, 256, shape).astype("uint8")


def summary(framework, y):
    """The shape, the norm, and a random projection relative to the norm."""
    values = framework.cuda.to_cpu(y.array).astype(float)
    norm = numpy.linalg.norm(values.ravel())
    projection = (values * numpy.random.RandomState(1).normal(size=values.shape)).sum() / norm
    return [list(values.shape), float(f"{norm:.6g}"), round(projection, 5)]


def run(framework, name, arguments, size, device=-1):
    """A checksum of the saved keys and shapes, and every layer's output, with seeded random weights."""
    numpy.random.seed(0)
    model = getattr(framework.links, name)(None, *arguments)
    saved = framework.serializers.DictionarySerializer()
    model.serialize(saved)
    keys = sorted((key, numpy.shape(value)) for key, value in saved.target.items())
    model.to_device(device)
    with framework.using_config("train", False), framework.no_backprop_mode():
        outputs = model.extract([image(50, 60, 3)], model.available_layers, (size, size))
    layers = {layer: summary(framework, outputs[layer]) for layer in model.available_layers}
    return {"keys": zlib.crc32(repr(keys).encode()), "layers": layers}
