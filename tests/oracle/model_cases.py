"""Programs that run on Chainer and on dynchain alike. Each takes the package, and gives a dict of arrays."""

import importlib

import numpy


def _same(array):
    return array


INITIALIZERS = [
    *[(name, {"scale": 0.7}, (4, 3, 2)) for name in ("Normal", "LeCunNormal", "GlorotNormal", "HeNormal")],
    *[(name, {"scale": 0.7}, (4, 3, 2)) for name in ("Uniform", "LeCunUniform", "GlorotUniform", "HeUniform")],
    ("HeNormal", {"fan_option": "fan_out"}, (4, 3, 2)),
    ("Normal", {"dtype": numpy.float16}, ()),
    ("Uniform", {"dtype": numpy.float64}, (3,)),
    *[("Orthogonal", {}, shape) for shape in [(), (3,), (2, 5), (5, 2), (4, 2, 2)]],
    ("Orthogonal", {"scale": -2.0, "mode": "basis"}, (3, 3)),
    ("Identity", {"scale": 2.0}, (3, 3)),
    ("Constant", {"fill_value": numpy.arange(3.0)}, (2, 3)),
    *[(name, {}, (2,)) for name in ("Zero", "One", "NaN")],
    *[
        (name, {}, shape)
        for name in ("UpsamplingDeconvFilter", "DownsamplingConvFilter")
        for shape in [(2, 1, 3), (2, 2, 4, 4), (1, 1, 5, 5, 5)]
    ],
]


def initial_values(package, xp=numpy):
    numpy.random.seed(0)
    module = package.initializers
    return {
        f"{i}-{name}": module.generate_array(getattr(module, name)(**options), shape, xp)
        for i, (name, options, shape) in enumerate(INITIALIZERS)
    }


# An optimizer, its arguments, the hyperparameter that is put on a schedule, and perhaps a hook with its arguments.
OPTIMIZERS = {
    "SGD": ("SGD", (0.1,), "lr"),
    "MomentumSGD": ("MomentumSGD", (0.1, 0.8), "lr"),
    "CorrectedMomentumSGD": ("CorrectedMomentumSGD", (0.1, 0.8), "lr"),
    "NesterovAG": ("NesterovAG", (0.1, 0.8), "lr"),
    "AdaGrad": ("AdaGrad", (0.1, 0.01), "lr"),
    "AdaDelta": ("AdaDelta", (0.8, 0.01), "rho"),
    "RMSprop": ("RMSprop", (0.1, 0.8, 0.01), "lr"),
    "RMSprop-inside": ("RMSprop", (0.1, 0.8, 0.01, True), "lr"),
    "RMSpropGraves": ("RMSpropGraves", (0.1, 0.8, 0.7, 0.01), "lr"),
    "SMORMS3": ("SMORMS3", (0.3, 0.01), "lr"),
    "MSVAG": ("MSVAG", (0.2, 0.8, 0.7, 0.1), "lr"),
    "Adam": ("Adam", (), "alpha"),
    "AdamW": ("AdamW", (0.1, 0.8, 0.7, 0.01, 0.6, 0.1), "alpha"),
    "AMSGrad": ("AMSGrad", (0.1, 0.8, 0.5, 0.01, 0.6), "alpha"),
    "AdaBound": ("AdaBound", (0.1, 0.8, 0.7, 0.1, 0.9, 0.01, 0.6), "alpha"),
    "AMSBound": ("AMSBound", (0.1, 0.8, 0.5, 0.1, 0.9, 0.01, 0.6), "alpha"),
    "WeightDecay": ("SGD", (0.1,), "lr", "WeightDecay", (0.3,)),
    "Lasso": ("SGD", (0.1,), "lr", "Lasso", (0.3,)),
    "GradientHardClipping": ("SGD", (0.1,), "lr", "GradientHardClipping", (-0.3, 0.5)),
    "GradientClipping": ("SGD", (0.1,), "lr", "GradientClipping", (3.0,)),
    "GradientLARS": ("SGD", (0.1,), "lr", "GradientLARS", (1.5, 0.2, 0.01)),
    "GradientNoise": ("SGD", (0.1,), "lr", "GradientNoise", (0.3,)),
}


def optimize(package, case, send=_same, dtype=numpy.float64, loss_scale=None):
    """Five steps, with a schedule, a parameter's own hyperparameter, a late start and a missing gradient."""
    name, arguments, scheduled, *hook = OPTIMIZERS[case]
    numpy.random.seed(0)
    rng = numpy.random.RandomState(1)
    link = package.Link()
    with link.init_scope():
        for key, shape in [("a", (2, 3)), ("b", ()), ("late", (2,)), ("own", (3,)), ("unused", (2,))]:
            setattr(link, key, package.Parameter(send(numpy.asarray(rng.normal(size=shape), dtype))))
    optimizer = getattr(package.optimizers, name)(*arguments).setup(link)
    if hook:
        optimizer.add_hook(getattr(package.optimizer_hooks, hook[0])(*hook[1]))
    setattr(link.own.update_rule.hyperparam, scheduled, 0.05)
    for step in range(5):
        link.late.update_rule.enabled = step > 1
        link.cleargrads()
        for param in (link.a, link.b, link.late, link.own):
            param.grad = send(numpy.asarray(rng.normal(size=param.shape) * (loss_scale or 1), dtype))
            param._loss_scale = loss_scale
        optimizer.update()
        setattr(optimizer, scheduled, getattr(optimizer, scheduled) * 0.9)
    serializer = package.serializers.DictionarySerializer()
    serializer.save(link)
    serializer["optimizer"].save(optimizer)
    return serializer.target


# A link, its arguments, the input's shape, and a hook with its arguments.
LINK_HOOKS = {
    "spectral": ("Linear", (4, 3), (2, 4), "SpectralNormalization", {}),
    "spectral-lazy": ("Linear", (None, 3), (2, 4), "SpectralNormalization", {"use_gamma": True}),
    "spectral-options": (
        *("Convolution2D", (2, 3, 2), (1, 2, 3, 3), "SpectralNormalization"),
        {"n_power_iteration": 3, "eps": 0.01, "use_gamma": True, "factor": 2.0},
    ),
    "spectral-deconvolution": ("Deconvolution2D", (2, 3, 2), (1, 2, 2, 2), "SpectralNormalization", {}),
    "standard": ("Convolution2D", (None, 3, 2), (1, 2, 3, 3), "WeightStandardization", {"eps": 0.1}),
    "standard-deconvolution": ("Deconvolution2D", (2, 3, 2), (1, 2, 2, 2), "WeightStandardization", {}),
}


def run_link_hook(package, case, device=-1):
    name, arguments, shape, hook, options = LINK_HOOKS[case]
    numpy.random.seed(0)
    link = getattr(package.links, name)(*arguments).to_device(device)
    link.add_hook(getattr(importlib.import_module(f"{package.__name__}.link_hooks"), hook)(**options))
    x = link.device.send(numpy.random.RandomState(1).normal(size=shape).astype("f"))
    results = {}
    for step, train in enumerate([True, False, True]):
        with package.using_config("train", train):
            y = link(x)
        results[f"y{step}"] = y.array
    if name != "Deconvolution2D":  # Chainer's backward raises for that link under these hooks.
        link.cleargrads()
        package.functions.sum(y * y).backward()
        results.update({f"grad{path}": param.grad for path, param in link.namedparams()})
    serializer = package.serializers.DictionarySerializer(results)
    serializer.save(link)
    return results


def saved_model(package):
    """Nested links, with a persistent array and counter, and a layer that is never initialised."""
    inner = package.Link()
    inner.add_param("scale", (2,), initializer=package.initializers.Normal())
    inner.add_persistent("mean", numpy.random.normal(size=2).astype("f"))
    inner.add_persistent("count", int(numpy.random.randint(100)))
    Linear = package.links.Linear
    return package.Chain(stack=package.Sequential(Linear(None, 2), abs, Linear(2, 1)), inner=inner, idle=Linear(2))


def train_saved_model(package, optimizer, steps):
    x = numpy.arange(6, dtype="f").reshape(2, 3)
    model = optimizer.target
    for _ in range(steps):
        optimizer.update(lambda: package.functions.sum(model.stack(x)) * package.functions.sum(model.inner.scale))
