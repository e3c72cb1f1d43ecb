"""Under `cudnn_deterministic`, a program that is replayed in parts has the very bits of an eager one."""

import concurrent.futures
import contextlib
import io
import operator
import warnings
import weakref

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import compiler, optimizer_hooks, optimizers, serializers
from dynchain.backends import array_ops, seeding
from dynchain.compiler import CompileWarning
from dynchain.compiler.parts.ordered import OrderedPart
from dynchain.core.backward_pass import backward_from
from dynchain.distributed._buckets import last_uses
from dynchain.utils._dtypes import is_floating
from tests.compiler import test_parts as uses
from tests.compiler.running import Run
from tests.compiler.trunk import Trunk, total
from tests.operations import harness
from tests.places import KERNEL_PLACES
from tests.records import kit
from tests.reliability.mixed import BATCH, Mixed, Training, examples

pytestmark = pytest.mark.filterwarnings("ignore:backward. this Variable has no graph")


@pytest.fixture(autouse=True)
def deterministic():
    with dynchain.using_config("cudnn_deterministic", True):
        yield


@pytest.fixture
def folded(monkeypatch):
    """An entry for each backward of a part that was replayed."""
    calls, before = [], OrderedPart._before_launch
    monkeypatch.setattr(OrderedPart, "_before_launch", lambda *arguments: calls.append(1) or before(*arguments))
    return calls


def bits(values):
    return [(x.shape, x.dtype, x.tobytes()) for x in values]


def replays(place, program, kind="replayed"):
    """The fewest calls of that kind of any of the program's steps, after comparing every bit that it gave."""
    runs = Run(place, False), Run(place, True)
    expected, actual = (bits(run.values(program)) for run in runs)
    assert [i for i, (a, b) in enumerate(zip(actual, expected, strict=True)) if a != b] == []
    return min(step.calls[kind] for step in runs[1].steps)


def noise(run, dtype="f", shape=(8, 8)):
    return run.place.send(run.rng.randn(*shape).astype(dtype))


def shared_with_the_outside(model, call, x):
    before = F.tanh(model.left(x))
    h, a, b = call(x * before)
    (total(F.tanh(model.left(F.tanh(model.first(a)))) * h) + total(call(x)[1] * x * before) + total(b)).backward()


def sliced_outside(model, call, x):
    first = x[2:5]
    h, a, _ = call(x)
    (total(h[1:4] * first) + total(h * a) + total(h[3:] * x[:5]) + total(model.left.W[1:3])).backward()


def accumulated_with_a_scale(model, call, x):
    for scale in (3.0, 3.0, 5.0):
        h, a, b = call(x)
        total(call(h * b)[1] * a).backward(loss_scale=scale)


def read_by_forget(model, call, x):
    h, a, b = call(x)
    total(F.forget(lambda y: F.tanh(model.left(y * h)), a) * b).backward()


def from_several_starts(model, call, x):
    h, a, b = call(x)
    dynchain.backward([h, a, b], [x.array] * 3)


def under_a_hook(model, call, x):
    h, a, b = call(x)
    with dynchain.function_hooks.TimerHook():
        (total(h[1:]) + total(h * a * b)).backward()


def given_a_creator_late(model, call, x):
    h, a, b = call(x)
    early = dynchain.Variable(x.array)
    loss = total(early * a) + total(h * b)
    made = call(x)[1] * h
    made.creator.outputs, early.creator = (weakref.ref(early.node),), made.creator
    loss.backward()


def built_by_two_threads(model, call, x):
    def branch(h):
        with dynchain.using_config("use_cudnn", use_cudnn), dynchain.using_config("cudnn_deterministic", True):
            return h * F.tanh(h)

    (h, a, b), use_cudnn = call(x), dynchain.config.use_cudnn
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        other = thread.submit(branch, h).result()
    total(call(other)[1] * a * b * h).backward()


FOLDED = [uses.twice, uses.one_output_and_then_another, uses.edited_before_backward]
FOLDED += [shared_with_the_outside, sliced_outside, accumulated_with_a_scale, read_by_forget]
UNFOLDED = [uses.retained, uses.for_an_output, uses.penalty, uses.one_output_unchained, uses.trunk_unchained]
UNFOLDED += [uses.seeded_through_a_sibling, uses.frozen_for_a_derivative, from_several_starts, under_a_hook]
UNFOLDED += [given_a_creator_late, built_by_two_threads]


@pytest.mark.parametrize("use", FOLDED + UNFOLDED)
@pytest.mark.parametrize("kind", [Trunk, uses.Fork])
def test_uses_of_the_results(place, folded, kind, use):
    def program(run):
        model, _ = run.trained(kind())
        call = run.compile(model)
        for _ in range(4):
            model.cleargrads()
            yield from use(model, call, x := dynchain.Variable(noise(run))) or ()
            yield from uses.gradients(model, x)

    assert replays(place, program) >= 3
    assert bool(folded) == (use in FOLDED)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_recurrent_state_and_weights_that_get_many_terms(place, folded, dtype):
    def program(run):
        with dynchain.using_config("dtype", numpy.dtype(dtype)):
            model, optimizer = run.trained(dynchain.ChainList(L.EmbedID(8, 8), L.LSTM(8, 8)))
        embed, lstm = model
        call = run.compile(lambda words: F.linear(F.dropout(lstm(embed(words))), embed.W))
        for _ in range(3):
            loss = sum(total(call(place.send(run.rng.randint(8, size=4).astype("i")))) for _ in range(7))
            model.cleargrads()
            loss.backward()
            loss.unchain_backward()
            yield from uses.gradients(model)
            optimizer.update()

    assert replays(place, program) >= 17
    assert len(folded) >= 10


@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_result_that_is_used_many_times_inside_and_outside(place, folded, dtype, retains):
    """Inside, the uses that are made first lie deepest, so that their ranks would give another order."""

    def forward(x):
        h = F.tanh(x)
        return h, h * F.tanh(F.tanh(x)) + h * F.tanh(x * x) + h * x

    def program(run):
        call = run.compile(forward)
        for uses_outside in (1, 1, 1, 6, 6, 6):
            h, y = call(x := dynchain.Variable(noise(run, dtype)))
            F.sum(sum(h * noise(run, dtype) for _ in range(uses_outside)) * y).backward(retain_grad=retains)
            yield x.grad

    assert replays(place, program) == 5
    assert bool(folded) != retains


def test_views_keep_their_alignment_and_their_gaps(place):
    """Kernels are chosen by both, and with them the order of sums."""

    def program(run):
        W = dynchain.Variable(noise(run, shape=(4101,)))
        call = run.compile(lambda x, wide: (wide.strides, F.concat([F.tanh(W)[:3], x], 0) * 3, (x * x)[1:]))
        for _ in range(4):
            x = dynchain.Variable(noise(run, shape=(4097,)))
            strides, y, shifted = call(x, noise(run, shape=(64, 1024))[:, 1:65])
            total(y).backward()
            yield from (numpy.array(strides), F.sum(shifted), x.grad)

    assert replays(place, program) == 3


def test_an_unfolded_call_keeps_the_weights_that_it_was_given(place):
    def program(run):
        model, _ = run.trained(Trunk())
        call = run.compile(model)
        for _ in range(6):
            a = call(x := dynchain.Variable(noise(run)))[1]
            (slope,) = dynchain.grad([total(a)], [x], enable_double_backprop=True)
            model.first.W.array = noise(run)
            call(x)
            model.cleargrads()
            total(slope).backward()
            yield from uses.gradients(model, x)

    assert replays(place, program) >= 10


@pytest.mark.parametrize("unfolds", [False, True])
def test_progress_tells_of_no_gradient_before_it_is_complete(place, unfolds):
    """Buckets are sent to other ranks on its word. The branch that is made last has the lowest ranks."""
    run = Run(place, True)
    model, head, last = everything = run.trained(dynchain.ChainList(Trunk(), L.Linear(8, 8), L.Linear(8, 8)))[0]
    call, early = run.compile(model), {}

    def progress(rank, store):
        for param in everything.params():
            if rank < ranks.get(param.node, 0) and id(param) not in early:
                store(param.node)
                early[id(param)] = param, array_ops.copy(param.grad)

    for _ in range(4):
        early.clear()
        everything.cleargrads()
        a = call(call(F.tanh(F.tanh(noise(run) * model.left.W)))[2])[1]
        loss = total(last(head(a) * F.tanh(head(F.tanh(model.left.W)))))
        ranks, _ = last_uses(loss)
        backward_from(loss, unfolds, False, None, progress)
        assert id(last.W) in early and id(head.W) in early
        assert all(bits([place.fetch(x.grad)]) == bits([place.fetch(copy)]) for x, copy in early.values())


def test_a_stored_variable_with_a_graph(place, folded):
    def program(run):
        (model, _), held = run.trained(Trunk()), {}
        call = run.compile(lambda x: model(F.linear(x, held["W"]) * held["W"])[1])
        held["W"] = F.tanh(model.left.W)
        for _ in range(6):
            (total(call(call(noise(run)))) + total(held["W"])).backward()
            yield from uses.gradients(model)

    assert replays(place, program) >= 9
    assert folded


def first_and_cudnn_cases():
    cases = harness.parameters(differentiable=True)
    return [each for each in cases if each.values[1] is each.values[0].cases[0] or each.values[1].cudnn]


@pytest.mark.parametrize("at", KERNEL_PLACES[1:])
@pytest.mark.parametrize(("record", "case"), first_and_cudnn_cases())
def test_every_operation_folded_and_unfolded(record, case, at):
    run = harness.Run(record, case, "float32" if "float32" in record.dtypes else None, at)

    def operation(*xs):
        remaining = iter(xs)
        return kit.flatten(case.call(record.function, [next(remaining) if a is None else a for a in fixed]))

    def values(call):
        dynchain.seed(1)
        for retains in (False, False, False, True):
            xs = run.variables(run.primals)
            ys = [y for y in call(*xs) if isinstance(y, dynchain.Variable) and is_floating(y.dtype)]
            loss = sum(F.sum(y * gy).astype("f") for y, gy in zip(ys, run.variables(run.directions(ys, "gy"))))
            call(*run.variables([numpy.asarray(numpy.flip(x)) for x in run.primals]))  # Takes the recording's memory.
            loss.backward(retain_grad=retains)
            yield from bits(run.fetch([*ys, *[x.grad for x in xs]], [*ys, *xs]))

    with at.active(), warnings.catch_warnings(record=True, action="always", category=CompileWarning) as refusals:
        fixed = [None if tensor.differentiable else run.send(a) for a, tensor in zip(run.arrays, run.tensors)]
        assert list(values(compiled := dynchain.compile(operation))) == list(values(operation))
    assert compiled.calls["replayed"] or refusals


def test_a_users_node_keeps_its_call_eager(place):
    def program(run):
        model, _ = run.trained(Trunk())
        call = run.compile(lambda x: uses.Calling(abs, 2.0).apply((model(x)[1],))[0])
        for _ in range(5):
            total(call(noise(run))).backward()
            yield from uses.gradients(model)

    with pytest.warns(CompileWarning, match="Calling cannot be differentiated in a part"):
        assert replays(place, program, "partly replayed") >= 2


OPERATIONS = [
    operator.mul,
    operator.add,
    lambda a, b: F.tanh(a),
    lambda a, b: F.concat([a[:3], b[3:]], 0),
    lambda a, b: F.concat([a[:, 1:], b[:, :1]]) * a.T,
    lambda a, b: F.tanh(F.linear(a, b)),
]
numbers = st.integers(0, 11)
lines = st.tuples(st.integers(0, len(OPERATIONS) - 1), numbers, numbers)
bodies = st.tuples(st.lists(lines, min_size=1, max_size=5), st.lists(numbers, max_size=2))
calls = st.tuples(st.sampled_from(["first", "second"]), numbers, numbers)


def drawn_function(body, outputs, weights):
    def function(a, b):
        values = [*weights, a, b]
        for number, i, j in body:
            values.append(OPERATIONS[number](values[-1 - i % len(values)], values[j % len(values)]))
        return (values[-1], *[values[-1 - i % len(body)] for i in outputs])

    return function


@given(
    parts=st.fixed_dictionaries({"first": bodies, "second": bodies}),
    steps=st.lists(calls | lines, min_size=2, max_size=7),
    dtype=st.sampled_from("fe"),
    ending=st.sampled_from(["plain", "plain", "retained", "penalty"]),
)
def test_random_graphs_that_share_weights_inputs_and_results(place, parts, steps, dtype, ending):
    def program(run):
        weights = [dynchain.Parameter(noise(run, dtype) / 2) for _ in range(2)]
        functions = {name: run.compile(drawn_function(*each, weights)) for name, each in parts.items()}
        for _ in range(3):
            x, other = (dynchain.Variable(noise(run, dtype) / 2) for _ in range(2))
            values = [*weights, x, *functions["first"](x, other), *functions["second"](other, x)]
            for which, i, j in steps:
                a, b = values[-1 - i % len(values)], values[j % len(values)]
                values += functions[which](a, b) if which in functions else [OPERATIONS[which](a, b)]
            loss = sum(F.sum(F.tanh(y)) for y in values[:1:-2])
            if ending == "penalty":
                slopes = dynchain.grad([loss], [x, *weights], enable_double_backprop=True)
                loss += sum(F.sum(F.tanh(slope)) for slope in slopes if slope is not None)
            loss.backward(retain_grad=ending == "retained")
            yield from uses.gradients(other, *values)

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert replays(place, program) >= 2


def test_a_step_with_effects_is_replayed_in_parts(place, folded):
    def program(run):
        (model, optimizer), losses = run.trained(Trunk(), optimizers.Adam), []
        optimizer.add_hook(optimizer_hooks.GradientClipping(0.1))

        @run.compile
        def step(x):
            optimizer.update(lambda: total(model(model(x)[0])[1] * model.left(x)) * float(numpy.random.rand()))
            losses.append(float(total(model(x)[2]).item()))

        for _ in range(8):
            step(noise(run))
            yield from (*model.params(), numpy.array(losses))

    with pytest.warns(CompileWarning, match="not replayed whole"):
        assert replays(place, program, "partly replayed") >= 5
    assert len(folded) >= 6


@pytest.mark.filterwarnings("ignore:.*is not finite")
def test_a_dynamic_loss_scale_is_the_same_in_a_whole_step_and_among_parts(place):
    def weights(around):
        dynchain.seed(1)
        model, optimizer = (run := Run(place, False)).trained(Trunk())
        optimizer.loss_scaling(interval=11)
        step = around(lambda x: optimizer.update(lambda: total(model(x)[1])))
        for i in range(14):  # After an overflow, the scale is no power of two.
            step(noise(run) * (numpy.inf if i == 1 else 1))
        return bits(map(place.fetch, [*model.params(), model.first.W.grad]))

    assert weights(compiler.in_parts()) == weights(dynchain.compile)


def test_half_precision_gradients_that_outlive_an_update(place):
    def program(run):
        with dynchain.using_config("dtype", numpy.dtype("float16")):
            model, optimizer = run.trained()
        update = run.compile(optimizer.update)
        for _ in range(6):
            for _ in range(2):
                F.mean(F.tanh(model(noise(run, "e")))).backward()
            update()
            yield model.W

    assert replays(place, program) >= 3


def resume(place, kind, batch):
    """The resumed run has its first, eager calls where the unbroken one has replays."""

    def train(start, snapshot=None):
        dynchain.seed(start)
        model = kind().to_device(place.device)
        optimizer, saved = optimizers.Adam(0.01).setup(model), None
        if snapshot:
            for owner, file in zip((model, optimizer), snapshot[1:]):
                serializers.load_npz(io.BytesIO(file.getvalue()), owner)
            seeding.set_random_state(snapshot[0])
        with compiler.everywhere():
            for i in range(start, 8):
                if i == 4:
                    saved = seeding.get_random_state(), io.BytesIO(), io.BytesIO()
                    for owner, file in zip((model, optimizer), saved[1:]):
                        serializers.save_npz(file, owner)
                first, second = (model(*map(place.send, batch(i + j))) for j in (0, 9))
                model.cleargrads()
                (first + second).backward()
                optimizer.update()
        return bits(map(place.fetch, model.params())), saved

    whole, snapshot = train(0)
    assert train(4, snapshot)[0] == whole


def test_a_loop_is_resumed_with_the_bits_of_an_unbroken_one(place, capsys):
    class Tied(Trunk):
        def __call__(self, x):
            h, a, b = super().__call__(F.dropout(x))
            return total(self.left(h * a) * self.left(b))

    resume(place, Tied, lambda i: [numpy.random.RandomState(i).randn(8, 8).astype("f")])
    assert "replayed Tied, 7 of 8 calls; Adam.update, 3 of 4 calls" in capsys.readouterr().err


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize("use_cudnn", ["never", "auto", "always"])
@pytest.mark.parametrize("at", KERNEL_PLACES[2:])
def test_a_loop_over_layers_of_most_families_is_resumed(at, use_cudnn, autocast, capsys):
    with at.active(), dynchain.using_config("use_cudnn", use_cudnn), dynchain.autocast(autocast):
        resume(at, Mixed, lambda i: examples(BATCH, i))
    replayed = capsys.readouterr().err.partition("Not replayed")[0]
    # cuDNN's batch normalization keeps bare memory, which cannot be copied for a call.
    assert ("Adam.update" if use_cudnn == "always" else "replayed Mixed") in replayed


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize("at", KERNEL_PLACES[2:])
def test_a_whole_step_and_its_parts_have_the_same_bits_where_cudnn_is_optional(at, autocast):
    def trained(is_whole):
        training = Training(at, compiled=is_whole)
        with contextlib.nullcontext() if is_whole else compiler.in_parts():
            return [training(i) for i in range(6)], training.bits()

    with at.active(), dynchain.using_config("use_cudnn", "auto"), dynchain.autocast(autocast):
        assert trained(False) == trained(True)
