"""Short training histories of the normalization links, written to run under real Chainer too."""

import numpy

import dynchain
from tests.records import kit

L = dynchain.links
SCENARIOS = {
    "batch": (lambda: L.BatchNormalization(3), (5, 3, 3)),
    "batch_options": (
        lambda: L.BatchNormalization(3, 0.7, 0.1, None, True, False, 2, None, None, 0.5, numpy.float32([1, 2, 3])),
        (7, 3),
    ),
    "batch_without_gamma": (lambda: L.BatchNormalization((3, 3), use_gamma=False, initial_beta=0.5), (5, 3, 3)),
    "batch_lazy": (
        lambda: L.BatchNormalization(axis=(0, 2), initial_gamma=dynchain.initializers.Normal(1)),
        (5, 3, 3, 3),
    ),
    "renormalization": (lambda: L.BatchRenormalization(3, rmax=3, dmax=5, initial_gamma=2), (5, 3, 3)),
    "decorrelated": (lambda: L.DecorrelatedBatchNormalization(6, groups=2), (5, 6, 3)),
    "layer": (lambda: L.LayerNormalization(initial_gamma=2, initial_beta=1), (3, 7)),
    "group": (lambda: L.GroupNormalization(3, eps=0.1), (2, 9, 5)),
}


def history(name, device=-1):
    """Digests of outputs and gradients while training, finetuning and testing, and then of what is saved."""
    make, shape = SCENARIOS[name]
    numpy.random.seed(0)
    link, rng, arrays = make(), kit.generator(name), {}
    if device != -1:
        link.to_device(device)
    finetune = {"finetune": True} if hasattr(link, "N") else {}
    for step, (train, options) in enumerate([(True, {}), (False, {}), (True, finetune), (True, finetune), (True, {})]):
        x, gy = (link.device.send(array) for array in rng.uniform(-1, 2, (2, *shape)).astype("float32"))
        x = dynchain.Variable(x)
        link.cleargrads()
        with dynchain.using_config("train", train):
            y = link(x, **options)
        y.grad = gy
        y.backward()
        arrays.update({f"{step} y": y.array, f"{step} gx": x.grad})
        arrays.update({f"{step} g{path}": parameter.grad for path, parameter in link.namedparams()})
    saved = dynchain.serializers.DictionarySerializer()
    saved.save(link)
    arrays.update(saved.target)
    return {key: kit.digest(dynchain.cuda.to_cpu(array)) for key, array in arrays.items()}
