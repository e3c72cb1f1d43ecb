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


_LSTM = {"words": 10000, "units": 650, "dropout": 0.5}
_GPT2 = {"words": 50304, "context": 1024, "layers": 12, "heads": 12, "units": 768}

FULL = {
    "fashion": Workload("ConvNet", {"side": 28, "classes": 10, "dropout": 0.25}, (128, 1, 28, 28), "adam", "float32"),
    "mlp": Workload("MLP", {"units": 1000, "classes": 10}, (100, 784), "adam", "tf32"),
    "lstm": Workload("LanguageModel", _LSTM, (20, 35), "momentum", "tf32", tolerance=1e-3),
    "resnet18": _resnet((2, 2, 2, 2), False, 10, (128, 3, 32, 32), 3),
    "resnet50": _resnet((3, 4, 6, 3), True, 1000, (256, 3, 224, 224), 22),
    "gpt2": Workload("GPT2", _GPT2, (16, 1024), "adam", "bfloat16", 26, 1e-3),
    # A control, which nothing is tuned for: it shows whether the gains carry over.
    "unet": Workload("UNet", {"width": 32, "classes": 8}, (16, 3, 128, 128), "adam", "bfloat16", 4, per_pixel=True),
}
SMALL = {
    "fashion": FULL["fashion"].changed((4, 1, 8, 8), side=8),
    "mlp": FULL["mlp"].changed((4, 784), units=16),
    "lstm": FULL["lstm"].changed((3, 5), words=20, units=8),
    "resnet18": FULL["resnet18"].changed((8, 3, 32, 32), width=4, depths=(2, 1, 1)),
    "resnet50": FULL["resnet50"].changed((8, 3, 32, 32), width=2, depths=(2, 1, 1), classes=10),
    "gpt2": FULL["gpt2"].changed((2, 6), words=24, context=6, layers=2, heads=2, units=16),
    "unet": FULL["unet"].changed((2, 3, 8, 8), width=8),
}
LEARNING_RATES = {"adam": 3e-4, "momentum": 1e-2}
