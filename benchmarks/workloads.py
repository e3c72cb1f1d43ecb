"""What a training step is for each model: sizes, data, optimiser and precision. Both frameworks read it from here."""

import dataclasses

import numpy


@dataclasses.dataclass(frozen=True)
class Workload:
    """`model` names a class that both `dynchain_models` and `torch_models` have, and `sizes` are its arguments.

    `precision` is 'float32', 'tf32' or 'bfloat16'. `gib` is the card memory to set aside for one process.
    `tolerance` bounds the relative difference of the two frameworks' float32 gradients. It is far above rounding where
    there are ReLUs: a unit that lands on the other side of 0 changes its gradient wholly, and batch norm spreads that.
    """

    model: str
    sizes: dict
    x_shape: tuple
    optimizer: str
    precision: str
    gib: float = 2.5
    tolerance: float = 1e-2
    per_pixel: bool = False

    def batch(self):
        """The same inputs and labels in every process."""
        rng = numpy.random.default_rng(0)
        if words := self.sizes.get("words"):
            x, t = rng.integers(0, words, (2, *self.x_shape), numpy.int32)
            return x, t.ravel()
        x = rng.standard_normal(self.x_shape, numpy.float32)
        return x, rng.integers(0, self.sizes["classes"], (len(x), *x.shape[2:] * self.per_pixel), numpy.int32)

    def changed(self, x_shape, **sizes):
        return dataclasses.replace(self, x_shape=x_shape, sizes=self.sizes | sizes)

    def for_checking(self):
        """The same network with no dropout, in strict float32, on a batch that is quick in that precision."""
        count = min(self.x_shape[0], max(2, 2**20 // int(numpy.prod(self.x_shape[1:])) // self.sizes.get("context", 1)))
        plain = self.changed((count, *self.x_shape[1:]), **({"dropout": 0.0} if "dropout" in self.sizes else {}))
        return dataclasses.replace(plain, precision="float32")


def _resnet(depths, bottleneck, classes, x_shape, gib):
    sizes = {"depths": depths, "bottleneck": bottleneck, "width": 64, "classes": classes}
    return Workload("ResNet", sizes, x_shape, "momentum", "bfloat16", gib, 1e-1)


def _inverted_residuals(channels, stages):
    """Each block's input, inner and output channels and its stride, from (growth, outputs, count, stride) by stage."""
    blocks = []
    for growth, outputs, count, stride in stages:
        for i in range(count):
            blocks.append((channels, growth * channels, outputs, 1 if i else stride))
            channels = outputs
    return blocks


_STAGES = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
_MOBILENET = {"blocks": _inverted_residuals(32, _STAGES), "units": 1280, "classes": 1000}
_VIT = {"side": 224, "patch": 16, "layers": 12, "heads": 6, "units": 384, "classes": 1000}
_LSTM = {"words": 10000, "units": 650, "dropout": 0.5}
_GPT2 = {"words": 50304, "context": 1024, "layers": 12, "heads": 12, "units": 768}

FULL = {
    "fashion": Workload("ConvNet", {"side": 28, "classes": 10, "dropout": 0.25}, (128, 1, 28, 28), "adam", "float32"),
    "mlp": Workload("MLP", {"units": 1000, "classes": 10}, (100, 784), "adam", "tf32"),
    "lstm": Workload("LanguageModel", _LSTM, (20, 35), "momentum", "tf32", tolerance=1e-3),
    "resnet18": _resnet((2, 2, 2, 2), False, 10, (128, 3, 32, 32), 3),
    "resnet50": _resnet((3, 4, 6, 3), True, 1000, (256, 3, 224, 224), 22),
    "gpt2": Workload("GPT2", _GPT2, (16, 1024), "adam", "bfloat16", 26, 1e-3),
    "unet": Workload("UNet", {"width": 32, "classes": 8}, (16, 3, 128, 128), "adam", "bfloat16", 4, per_pixel=True),
    "mobilenet": Workload("MobileNet", _MOBILENET, (64, 3, 224, 224), "momentum", "bfloat16", 6, 1e-1),
    # A control, which nothing is tuned for: it shows whether the gains carry over.
    "vit": Workload("VisionTransformer", _VIT, (64, 3, 224, 224), "adam", "bfloat16", 6, 1e-3),
}
SMALL = {
    "fashion": FULL["fashion"].changed((4, 1, 8, 8), side=8),
    "mlp": FULL["mlp"].changed((4, 784), units=16),
    "lstm": FULL["lstm"].changed((3, 5), words=20, units=8),
    "resnet18": FULL["resnet18"].changed((8, 3, 32, 32), width=4, depths=(2, 1, 1)),
    "resnet50": FULL["resnet50"].changed((8, 3, 32, 32), width=2, depths=(2, 1, 1), classes=10),
    "gpt2": FULL["gpt2"].changed((2, 6), words=24, context=6, layers=2, heads=2, units=16),
    "unet": FULL["unet"].changed((2, 3, 8, 8), width=8),
    "mobilenet": FULL["mobilenet"].changed(
        (8, 3, 16, 16), blocks=_inverted_residuals(4, _STAGES[:2]), units=8, classes=10
    ),
    "vit": FULL["vit"].changed((2, 3, 8, 8), side=8, patch=4, layers=2, heads=2, units=16, classes=10),
}
LEARNING_RATES = {"adam": 3e-4, "momentum": 1e-2}
