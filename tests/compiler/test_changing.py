"""What may change from call to call without a recording for each: numbers, arrays, rules' rates, and shapes."""

import contextlib
import math
import types
import warnings

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers
from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen.fused import generate
from dynchain.backends.ir.program import Group
from dynchain.compiler import CompileWarning, versions
from tests.compiler.running import replays


def trained_on(run, loss, optimizer=optimizers.SGD):
    model, optimizer = run.trained(optimizer=optimizer)
    return model, run.compile(lambda *arguments: optimizer.update(lambda: loss(model, *arguments)))


@pytest.mark.parametrize("kind", [float, int, numpy.float64])
def test_numbers_that_flow_into_operations_are_data(place, recordings, kind):
    def program(run):
        schedule = types.SimpleNamespace(step=0)

        def loss(model, x, ratio):
            weight = min(schedule.step / 10, 1.0)
            dynchain.report({"weight": weight})
            return F.mean(model(x) * (1 - ratio / 50)) * weight

        model, step = trained_on(run, loss)
        for schedule.step, x in run.batches(20):
            with dynchain.Reporter() as reporter:
                step(x, kind(schedule.step + 1))
            yield from (model.W, numpy.array(reporter.observation["weight"]))

    assert replays(place, program) >= 16 and len(recordings) <= 3


def test_each_call_of_a_part_keeps_its_own_numbers(place, recordings):
    def program(run):
        model, _ = run.trained()
        call = run.compile(lambda x, weight: F.tanh(model(x) * weight))
        for i, x in run.batches(6):
            model.cleargrads()
            F.sum(call(x, 0.1 * i) * call(x, 0.5 + i)).backward()
            yield model.W.grad

    assert replays(place, program) >= 9 and len(recordings) <= 4


def rounded_if_possible(w):
    with contextlib.suppress(TypeError):
        w = divmod(w, 1)[0]
    return w


@pytest.mark.parametrize(
    "use",
    [
        lambda w, known=(float,): known[0](w),
        lambda w: float(w) if type(w).__mro__[0] is float else 1.0,
        lambda w, known=(math.exp,): math.exp(w) if math.exp is known[0] else 1.0,
        lambda w: len(f"{w:.0e}") * w,
        lambda w: {w: 2.0}[w] * w,
        lambda w: w if type(w) is float else 1.0,
        lambda w: {float: w}.get(type(w + 1), 1.0),
        lambda w: 1.0 if hasattr(w, "__index__") else w,
        rounded_if_possible,
        lambda w: w if numpy.array([w]).dtype == float else 1.0,
    ],
)
def test_a_number_that_python_needs_is_used_by_python(place, use):
    def program(run):
        model, step = trained_on(run, lambda model, x, w: F.mean(model(x)) * use(w))
        for i, x in run.batches(24):
            step(x, i / 7)
            yield model.W

    with pytest.warns(CompileWarning, match="keeps changing"):
        assert replays(place, program, "partly replayed") >= 10


@pytest.mark.parametrize(
    "use",
    [
        math.exp,
        lambda w: float(w) / 3 + int(w) + sum([float(w * i) for i in (1, 2)]),
        lambda w: (1 + math.cos(math.pi * w)) / 2 + math.floor(w) + round(w, 1),
        lambda w: numpy.exp(-5 * (1 - numpy.clip(w, 0, 2)) ** 2),
    ],
)
def test_functions_of_changing_numbers_are_data(place, recordings, use):
    def program(run):
        model, step = trained_on(run, lambda model, x, w: F.mean(model(x)) * use(w))
        for i, x in run.batches(16):
            step(x, i / 7)
            yield model.W

    assert replays(place, program) >= 14 and len(recordings) == 1
    assert type(numpy.exp) is numpy.ufunc and type(math.cos) is types.BuiltinFunctionType


SEEN = []


def inverse_or_one(w):
    try:
        return 1 / (w % 3)
    except ZeroDivisionError:
        return 1.0


@pytest.mark.parametrize("use", [inverse_or_one, lambda w, last=7: 9.0 if w is last else w])
def test_a_path_that_no_comparison_shows_is_taken_only_by_its_numbers(place, use):
    def program(run):
        step = run.compile(lambda x, w: F.relu(x) * use(w))
        return (step(x, i + 1) for i, x in run.batches())

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        replays(place, program)


def test_a_float_that_stands_for_a_default_is_recognised(place):
    def program(run, weights=(0.5, 0.25, 0.125, 0.75, 1.5, 2.5)):
        step = run.compile(lambda x, w, default=weights[4]: F.relu(x) * (9.0 if w is default else w))
        return (step(x, weights[i % 6]) for i, x in run.batches())

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        replays(place, program)


@pytest.mark.parametrize("way", ["attribute", "tuple", "forget"])
def test_a_users_backward_is_given_real_numbers(place, way):
    def program(run):
        SEEN.clear()

        class Reversal(dynchain.FunctionNode):
            def __init__(self, rate):
                self.rate = (rate,) if way == "tuple" else rate

            def forward(self, inputs):
                return inputs

            def backward(self, indexes, gys):
                SEEN.append(rate := self.rate[0] if way == "tuple" else self.rate)
                return (gys[0] * -rate,)

        def forward(x, w):
            def scaled(x):
                if dynchain.config.in_recomputing:
                    SEEN.append(w)
                return x * w

            return F.forget(scaled, x) if way == "forget" else Reversal(w).apply((x,))[0]

        step = run.compile(forward)
        for i, x in run.batches(6):
            x = dynchain.Variable(x)
            F.sum(step(x, 0.5 + i) * step(x, 0.25 + i)).backward()
            yield x.grad
        assert {type(w) for w in SEEN} == {float}
        yield numpy.array(sorted(SEEN))

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert replays(place, program) >= 10 or way != "attribute"


def test_a_number_outside_a_functions_domain_raises(place):
    step, x = dynchain.compile(lambda x, w: F.relu(x) * math.log(w)), place.send(numpy.ones(4, "f"))
    for w in (4.0, 3.0, 2.0, 1.0):
        numpy.testing.assert_allclose(place.fetch(step(x, w)), math.log(w), 1e-6)
    with pytest.raises(ValueError, match=r"domain|positive"):
        step(x, 0.0)


@pytest.mark.parametrize(
    ("hook", "settings", "name"),
    [
        (optimizer_hooks.WeightDecay, [1.0], "rate"),
        (optimizer_hooks.Lasso, [1.0], "rate"),
        (optimizer_hooks.GradientClipping, [1.0], "threshold"),
        (optimizer_hooks.GradientHardClipping, [None, 1.0], "upper_bound"),
        (optimizer_hooks.GradientLARS, [], "weight_decay"),
    ],
)
def test_the_settings_of_hooks_are_data(place, recordings, hook, settings, name):
    def program(run):
        model, optimizer = run.trained()
        optimizer.add_hook(scheduled := hook(*settings))
        optimizer.loss_scaling(scale=4.0)
        step = run.compile(lambda x: optimizer.update(lambda: F.sum(model(x) ** 2)))
        for i, x in run.batches():
            setattr(scheduled, name, 1 / (i + 1))
            step(x)
            yield model.W

    assert replays(place, program) >= 10 and len(recordings) == 2


def test_an_annealed_temperature_is_data(place, recordings):
    def program(run):
        step = run.compile(lambda x, tau: F.gumbel_softmax(x if type(x) is not list else x[0], tau))
        return (step(x, 1 / (i + 1)) for i, x in run.batches(6))

    assert replays(place, program) >= 4 and len(recordings) <= 2


def in_half(function):
    return lambda x, w: F.cast(function(F.cast(x, "e"), w), "f")


SETTINGS = {
    "clip": lambda x, w: F.clip(x, -w, w),
    "half clip": in_half(lambda x, w: F.clip(x, None, w)),
    "clipped_relu": F.clipped_relu,
    "leaky_relu": F.leaky_relu,
    "selu": lambda x, w: F.selu(F.elu(x, w), w, 2 * w),
    "softplus": F.softplus,
    "rrelu": lambda x, w: F.rrelu(x, w / 2, w),
    "zoneout": lambda x, w: F.zoneout(-x, x, w),
    "drop_path": F.drop_path,
    "huber_loss": lambda x, w: F.huber_loss(x, -x, w),
    "triplet": lambda x, w: F.triplet(x, -x, x * x, w),
    "normalize": F.normalize,
    "layer_normalization": lambda x, w: F.layer_normalization(x, eps=w),
    "local_response_normalization": lambda x, w: F.local_response_normalization(x, 3, w, w, w),
    "gaussian_nll": lambda x, w: F.gaussian_nll(x, -x, w),
    "rotary_embedding": lambda x, w: F.rotary_embedding(x, F.sum(x, 1).array, 1e4 * w),
    "pad": lambda x, w: F.pad(x, 1, "constant", constant_values=w),
    "attention": lambda x, w: F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], scale=w),
    "attention's dropout": lambda x, w: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_ratio=w),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_settings_of_formulas_are_data(place, recordings, name):
    def program(run):
        function = SETTINGS[name]
        step = run.compile(lambda x, w: function(x, w))
        for i, x in run.batches(6):
            x = dynchain.Variable(array_ops.add(x, -0.5))
            F.sum(y := step(x, 0.1 + i / 17)).backward()
            yield from (y, x.grad)

    # Under 'always', clipped_relu's ceiling is baked into one of cuDNN's descriptors.
    with dynchain.using_config("use_cudnn", dynchain.config.use_cudnn.replace("always", "auto")):
        assert replays(place, program) == 5 and len(recordings) == 2  # One is the backward.


def test_the_settings_of_links_are_data(place, recordings):
    def program(run):
        norm, rnn = (x.to_device(run.place.device) for x in (L.BatchNormalization(8), L.NStepRNNTanh(2, 8, 8, 0)))
        step = run.compile(lambda x: rnn(None, [norm(x)[:2]])[1][0].array)
        for i, x in run.batches(8):
            norm.decay, rnn.dropout = 1 - 1 / (i + 2), 0.5 / (i + 1)
            yield from (step(x), norm.avg_mean, norm.avg_var)

    with dynchain.using_config("use_cudnn", "never"):
        assert replays(place, program) >= 6 and len(recordings) == 2


@pytest.mark.parametrize(("queries", "dtype", "tolerance"), [(1, "f", 1e-5), (1, "e", 4e-3), (16, "e", 4e-3)])
def test_the_scale_of_attentions_kernels_is_data(place, recordings, queries, dtype, tolerance):
    rng = numpy.random.RandomState(0)
    q, k, v = (rng.uniform(-1, 1, (1, 2, n, 8)).astype(dtype) for n in (queries, 16, 16))
    step = dynchain.compile(lambda *arrays, scale: F.scaled_dot_product_attention(*arrays, scale=scale).array)
    for scale in (0.9, 0.8, 0.7, -0.3, 1.5, 2.0, 2.5, 3.0):
        weights = numpy.exp(scale * q.astype("d") @ k.swapaxes(2, 3))
        y = place.fetch(step(*map(place.send, (q, k, v)), scale=scale))
        numpy.testing.assert_allclose(y, weights / weights.sum(3, keepdims=True) @ v, atol=tolerance)
    assert step.calls["replayed"] >= 6 and len(recordings) <= 2


def test_a_setting_that_leaves_its_range_raises(place):
    step, x = dynchain.compile(lambda x, w: F.clip(x, 0.5, w)), place.send(numpy.full(4, 9, "f"))
    assert [place.fetch(step(x, w))[0] for w in (4.0, 3.0, 2.0, 1.0)] == [4, 3, 2, 1]
    with pytest.raises(ValueError, match="must be below"):
        step(x, 0.25)


def test_a_number_that_decides_a_shape_is_a_shape(place, recordings):
    def program(run):
        step, x = run.compile(lambda x, n: F.relu(x[:n])), run.place.send(run.rng.rand(512).astype("f"))
        return (step(x, n) for _ in range(4) for n in range(16, 336, 16))

    assert replays(place, program) >= 40 and len(recordings) == 20


class Warming(optimizers.AdamRule):
    def update_core(self, param):
        super().update_core(param)
        array_ops.multiply(param.array, 1 - self.hyperparam.alpha, out=param.array)


class Halving(dynchain.UpdateRule):
    def update_core(self, param):
        array_ops.add(param.array, array_ops.multiply(param.grad, -self.hyperparam.alpha / 2), out=param.array)


class Counting(Halving):
    def update_core(self, param):
        array_ops.multiply(param.grad, 1 / math.sqrt(self.t), out=param.grad)
        super().update_core(param)


def with_rule(kind):
    def program(run):
        method = type("Method", (optimizers.Adam,), {"create_update_rule": lambda self: kind(self.hyperparam)})
        model, optimizer = run.trained(dynchain.Sequential(L.Linear(8, 8), F.tanh, L.Linear(8, 8)), method)
        step = run.compile(lambda x: optimizer.update(lambda: F.mean(model(x) ** 2)))
        for i, x in run.batches():
            optimizer.alpha = 0.1 / (i + 1)
            step(x)
            yield from (model[0].W, numpy.array(model[0].W.update_rule.t))

    return program


@pytest.mark.parametrize("rule", [Warming, Halving])
def test_rules_with_code_of_their_own_are_replayed(place, rule):
    assert replays(place, with_rule(rule)) >= 9


def test_a_rule_that_reads_its_count_costs_only_its_own_part(place):
    with pytest.warns(CompileWarning, match=r"reads .*\.t, or a rate"):
        assert replays(place, with_rule(Counting), "partly replayed") >= 8


@pytest.mark.parametrize("dtype", ["e", "f", "d"])
def test_a_dropout_ratio_is_data(place, recordings, dtype):
    def program(run):
        step = run.compile(lambda x, ratio: F.dropout(x, ratio).array)
        with dynchain.using_config("use_cudnn", "never"):
            for i in range(12):
                yield step(run.place.send(numpy.ones((64, 64), dtype)), 0.9 / (i + 1.3))

    assert replays(place, program) >= 10 and len(recordings) == 1


def test_many_shapes_share_their_memory(place, recordings):
    def program(run):
        model, step = trained_on(run, lambda model, x: F.sum(F.tanh(model(x))) * 0.01)
        for _ in range(4):  # A recording that needs a larger arena releases the others, until their next calls.
            for rows in range(17, 47, 2):
                step(run.place.send(run.rng.rand(rows, 8).astype("f")))
                yield from (model.W, model.W.grad)

    assert replays(place, program) >= 41 and len(recordings) == 15
    first, *others = [each.executable.emitted.memory for each in recordings]
    assert first is not None and all(memory is first for memory in others)


def test_the_first_of_many_shapes_share_their_kernels_too(place, recordings):
    step = dynchain.compile(lambda x, w: x / F.sum(F.exp(x * w), 1, keepdims=True))
    for i in range(80):
        step(dynchain.Variable(place.send(numpy.ones((8, 9 + i % 20), "f")), requires_grad=False), 1 + i / 100)
    groups = [x for each in recordings for x in each.executable.emitted.program.instructions if type(x) is Group]
    assert len(recordings) == 20 and len({generate(x, x.tiling).source for x in groups}) == 1


def test_a_run_of_new_shapes_takes_the_eager_routes(place, monkeypatch):
    step, warmed, run = dynchain.compile(lambda x: F.relu(x)), [], versions.Versions.run
    monkeypatch.setattr(versions.Versions, "run", lambda *arguments: warmed.append(1) or run(*arguments))
    for epoch in range(3):
        for length in range(1, 25):
            assert place.fetch(step(place.send(numpy.ones(16 * length, "f")))).all()
        assert epoch or len(warmed) < 12
    assert step.calls["replayed"] >= 24


def test_shapes_that_never_recur_are_named(place, recordings):
    step = dynchain.compile(lambda x: F.relu(x))
    with pytest.warns(CompileWarning, match=r"shape \(\d+,\).*buckets") as caught:
        for length in range(1, 200):
            step(place.send(numpy.ones(16 * length, "f")))
    assert len(caught) == 1 and not recordings and len(step._versions.signatures) < 8
