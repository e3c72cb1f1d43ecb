"""The optimizers that Chainer lacks, groups, users' formulas, and the moving average."""

import numpy
import pytest
import scipy.optimize
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers, serializers
from tests.optimizers.small_models import Weight, assert_weights, compiled, pair
from tests.places import NUMPY, WIDE_SWEEP_PLACES

SHAPES = [(3, 5), (6, 2), (2, 3, 4), (4,), ()]
WIDE = pytest.mark.parametrize("place", WIDE_SWEEP_PLACES, indirect=True)


def arrays(seed, dtype="d"):
    rng = numpy.random.RandomState(seed)
    return [numpy.asarray(rng.normal(size=shape), dtype) for shape in SHAPES]


def train(place, optimizer, dtype="d", steps=range(6), scale=None):
    """Steps with known gradients, while the rate falls. Where kernels run, they are replayed."""
    if optimizer.target is None:
        optimizer.setup(dynchain.ChainList(*[L.Parameter(place.send(w)) for w in arrays(0, dtype)]))
    model, rate = optimizer.target, "alpha" if hasattr(optimizer, "alpha") else "lr"

    def step(gradients):
        model.cleargrads()
        F.add(*[F.sum(w * g) for w, g in zip(model.params(), gradients)]).backward(loss_scale=scale)
        optimizer.update()

    step = compiled(place, step)
    for i in steps:
        step(place.send(arrays(i + 1, dtype)))
        setattr(optimizer, rate, getattr(optimizer, rate) * 0.9)
    return [place.fetch(param).astype(float) for param in model.params()]


def by_pytorch(kind, **options):
    optimizer = kind(weights := [torch.tensor(w) for w in arrays(0)], **options)
    for i in range(6):
        for w, g in zip(weights, arrays(i + 1)):
            w.grad = torch.tensor(g)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return [w.numpy() for w in weights]


def lion(lr, weight_decay):
    weights, means = arrays(0), [0] * len(SHAPES)
    for i in range(6):
        for j, g in enumerate(arrays(i + 1)):
            weights[j] = weights[j] - lr * 0.9**i * (numpy.sign(0.9 * means[j] + 0.1 * g) + weight_decay * weights[j])
            means[j] = 0.99 * means[j] + 0.01 * g
    return weights


def muon(lr, weight_decay):
    """The iteration acts on the singular values alone."""
    weights, means = arrays(0), [0] * 3
    for i in range(6):
        for j, g in enumerate(arrays(i + 1)[:3]):
            means[j] = 0.95 * means[j] + g
            u, s, v = numpy.linalg.svd((g + 0.95 * means[j]).reshape(len(g), -1), full_matrices=False)
            s /= numpy.linalg.norm(s)
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            step = (u * s @ v).reshape(g.shape) * max(1, len(g) ** 2 / g.size) ** 0.5
            weights[j] -= lr * 0.9**i * (step + weight_decay * weights[j])
    return weights[:3] + by_pytorch(torch.optim.AdamW, lr=lr * 0.05, betas=(0.95, 0.999), weight_decay=weight_decay)[3:]


REFERENCES = {
    "AdamW": lambda: by_pytorch(torch.optim.AdamW, lr=0.1, weight_decay=0.3, eps=1e-30),
    "Adafactor": lambda: by_pytorch(torch.optim.Adafactor, lr=0.1, weight_decay=0.3),
    "Lion": lambda: lion(0.1, 0.3),
    "Muon": lambda: muon(0.1, 0.3),
}


@WIDE
@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize(("dtype", "scale", "tolerance"), [("d", None, 1e-6), ("f", 8, 1e-4), ("e", 8, 4e-3)])
def test_against_a_reference(place, name, dtype, scale, tolerance):
    options = {"eps": 1e-30} if name == "AdamW" else {}  # PyTorch adds it at another place.
    actual = train(place, getattr(optimizers, name)(0.1, weight_decay=0.3, **options), dtype, scale=scale)
    for a, b in zip(actual, REFERENCES[name](), strict=True):
        assert_allclose(a, b, tolerance, tolerance)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_resumed_run_has_the_same_bits(name):
    first, second = (getattr(optimizers, name)(0.1, weight_decay=0.3) for _ in range(2))
    train(NUMPY, first, "e", range(3)), train(NUMPY, second, "e", ())
    second.target.load_state_dict(first.target.state_dict())
    serializers.NpzDeserializer(serializers.serialize(first)).load(second)
    for a, b in zip(*[train(NUMPY, each, "e", range(3, 6)) for each in (first, second)]):
        assert_array_equal(a, b)


def test_muon_leaves_a_group_to_adam_and_can_iterate_in_half_precision():
    train(NUMPY, optimizer := optimizers.Muon(0.1, weight_decay=0.3, dtype="bfloat16"), steps=())
    optimizer.add_group(optimizer.target[0], orthogonalize=False)
    actual = train(NUMPY, optimizer)
    assert_allclose(actual[0], by_pytorch(torch.optim.AdamW, lr=0.005, betas=(0.95, 0.999), weight_decay=0.3)[0], 1e-6)
    assert_allclose(actual[1], muon(0.1, 0.3)[1], atol=0.02)


def test_a_layer_that_joins_a_link_joins_its_group():
    def layer():
        return L.Linear(1, 1, nobias=True, initialW=1.0)

    model = dynchain.Sequential(dynchain.Sequential(layer()))
    optimizer = optimizers.SGD(0.5).setup(model)
    optimizer.add_group(model[0], lr=0.25)
    model[0].append(layer())
    model.append(layer())
    optimizer.update(lambda: model(numpy.ones((1, 1), "f")))
    assert [param.item() for param in model.params()] == [0.75, 0.75, 0.5]


def test_clipping_refuses_bounds_that_would_turn_gradients_round():
    with pytest.raises(ValueError, match="-1"):
        optimizer_hooks.GradientClipping(-1)
    with pytest.raises(ValueError, match="5 is above upper_bound -5"):
        optimizer_hooks.GradientHardClipping(5, -5)


def test_a_group_overrides_some_hyperparameters_and_follows_the_rest(place):
    def start():
        optimizer = optimizers.AdamW(0.1, weight_decay=1).setup(pair().to_device(place.device))
        return optimizer, optimizer.add_group([optimizer.target.b], weight_decay=0)

    optimizer, group = start()
    model = optimizer.target
    step = compiled(place, lambda: optimizer.update(lambda: model.a(0.0) + model.b(0.0)))
    for _ in range(4):
        step()
    optimizer.alpha, group.weight_decay = 0.5, 0.5
    step()
    assert_weights(model, 0.9**4 * 0.5, 0.75)
    resumed, group = start()
    serializers.NpzDeserializer(serializers.serialize(optimizer)).load(resumed)
    assert (group.alpha, group.weight_decay) == (0.5, 0.5)
    with pytest.raises(TypeError, match="'lr'"):
        optimizer.add_group(model.a, lr=1)
    with pytest.raises(ValueError, match="not a parameter that this optimizer trains"):
        optimizer.add_group(Weight(), alpha=1)


class ClippedRule(optimizers.FormulaRule):
    defaults = {"lr": 0.1, "limit": 2.5}

    def initial_state(self):
        return {"total": 0}

    def scalars(self):
        return {"rate": self.hyperparam.lr / self.t, "limit": self.hyperparam.limit}

    @staticmethod
    def formula(x):
        x.total += F.where(x.grad > 0, x.grad, 0)
        x.param -= x.rate * numpy.minimum(x.total, x.limit)


class Clipped(optimizers.FormulaMethod, rule=ClippedRule):
    pass


def test_a_users_formula_is_compiled(place):
    optimizer = Clipped(limit=3).setup(model := pair().to_device(place.device))
    step = compiled(place, lambda: optimizer.update(lambda: model.a() - model.b()))
    for _ in range(5):
        step()
    optimizer.lr = 0.2
    step()
    assert_weights(model, 1 - 0.3 - 0.3 / 4 - 0.3 / 5 - 0.6 / 6, 1)


@pytest.mark.parametrize("base", [optimizers.SGDRule, optimizers.AdamRule])
def test_a_subclass_with_its_own_lr_is_compiled(place, base):
    class Warming(base):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        @property
        def lr(self):
            return self.factor * self.t * (self.alpha_t / self.hyperparam.alpha if base is optimizers.AdamRule else 1)

    optimizer = optimizers.SGD().setup(model := pair().to_device(place.device))
    model.a.w.update_rule, model.b.w.update_rule = Warming(0.01), Warming(0.02)
    step = compiled(place, lambda: optimizer.update(lambda: model.a() + model.b()))
    for _ in range(6):
        step()
    assert_weights(model, 0.79, 0.58, tolerance=1e-5)


def test_clipping_tells_the_norm_that_it_saw(place):
    optimizer = optimizers.SGD(0.1).setup(model := pair().to_device(place.device))
    optimizer.add_hook(clipping := optimizer_hooks.GradientClipping(1))
    optimizer.set_loss_scale(16)
    step, norms = compiled(place, lambda x: optimizer.update(lambda: model.a(3 * x) + model.b(4 * x))), []
    assert clipping.norm is None
    for i in range(1, 6):
        step(dynchain.as_variable(place.send(numpy.full(1, i, "f"))))
        norms.append(clipping.norm)
    assert_allclose([place.fetch(norm) for norm in norms], [5, 10, 15, 20, 25], 1e-6)


def rosenbrock(link):
    x = link.W
    return F.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@WIDE
def test_lbfgs_needs_about_as_many_evaluations_as_scipys(place):
    start, calls = numpy.full(6, -1.2), []
    optimizer = optimizers.LBFGS(history_size=10).setup(link := L.Parameter(place.send(start.copy())))
    for _ in range(5):
        optimizer.update(lambda: calls.append(1) or rosenbrock(link))
        if abs(place.fetch(link.W) - 1).max() < 1e-6:
            break
    assert_allclose(place.fetch(link.W), 1, 1e-6)
    theirs = scipy.optimize.minimize(scipy.optimize.rosen, start, (), "L-BFGS-B", scipy.optimize.rosen_der, tol=1e-14)
    assert len(calls) < 1.5 * theirs.nfev


def test_lbfgs_resumes_and_leaves_what_is_frozen():
    def start():
        model = dynchain.Chain(used=L.Parameter(numpy.full(4, -1.2)), frozen=L.Parameter(numpy.ones(())).freeze())
        return optimizers.LBFGS(max_iter=4).setup(model)

    first, second = start(), start()
    for optimizer in (first, first, second):
        if optimizer is first and first.t == 1:
            second.target.load_state_dict(first.target.state_dict())
            serializers.NpzDeserializer(serializers.serialize(first)).load(second)
        optimizer.update(lambda model: rosenbrock(model.used) * model.frozen.W, optimizer.target)
    assert_array_equal(first.target.used.W.array, second.target.used.W.array)
    assert first.target.frozen.W.item() == 1


def test_lbfgs_draws_back_from_nan_and_refuses_what_it_cannot_do():
    optimizer = optimizers.LBFGS(lr=100).setup(model := Weight("float64"))
    optimizer.update(lambda: F.sum(10 * model.w - F.log(model.w)))
    assert_weights(model, 0.1)
    with pytest.raises(TypeError, match="needs the function"):
        optimizer.update()
    optimizer.add_hook(optimizer_hooks.WeightDecay(0.1))
    with pytest.raises(ValueError, match="WeightDecay"):
        optimizer.update(model)


@WIDE
@pytest.mark.parametrize("warmup", [False, True])
def test_a_moving_average_follows_weights_and_statistics(place, warmup):
    model = dynchain.Sequential(L.Linear(3), L.BatchNormalization(axis=0))
    optimizer = optimizers.SGD(0.1).setup(model)
    optimizer.add_hook(average := optimizers.MovingAverage(model, 0.3, warmup))
    model.to_device(place.device)
    step, expected = compiled(place, lambda x: optimizer.update(lambda: F.sum(model(x)[0]))), None
    for t in range(6):
        step(place.send(numpy.random.normal(size=(4, 2)).astype("f")))
        now = {key: place.fetch(value) for key, value in model.state_dict().items() if key != "1/N"}
        decay = min(0.3, (1 + t) / (10 + t)) if warmup else 0.3
        # What existed from the start began at 0. The rest starts from its first value.
        expected = expected or now | {"0/b": 0}
        expected = {key: decay * expected[key] + (1 - decay) * now[key] for key in now}
    for key, values in expected.items():
        assert_allclose(place.fetch(average.model.state_dict()[key]), values, 1e-5, 1e-6, err_msg=key)


def test_a_half_precision_average_moves_and_is_saved_with_its_optimizer():
    def start():
        optimizer = optimizers.SGD(0).setup(model := Weight("bfloat16"))
        optimizer.add_hook(average := optimizers.MovingAverage(model))
        model.w.array[...] = 2
        return optimizer, average

    optimizer, average = start()
    for _ in range(50):
        optimizer.update()
        saved = serializers.serialize(optimizer)
        optimizer, average = start()
        serializers.NpzDeserializer(saved).load(optimizer)
    assert_weights(average.model, 2 - 0.999**50, tolerance=2**-8)
