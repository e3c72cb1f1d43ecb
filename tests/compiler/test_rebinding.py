"""A parameter that is given another array costs no recording, and the array that it had is left alone."""

import copy
import gc
import warnings
import weakref

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizers
from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler import CompileWarning, homes, versions
from dynchain.compiler.parts import splitting
from tests.compiler.running import replays
from tests.host import runner
from tests.places import KERNEL_PLACES

# What cuDNN takes only under 'always' is undescribed work, which has a test of its own.
pytestmark = pytest.mark.parametrize("place", KERNEL_PLACES[:2], indirect=True)


@pytest.fixture(autouse=True)
def impatient(place, monkeypatch):
    monkeypatch.setattr(homes, "_MOST_CALM_CALLS", 3)
    if not place.on_gpu:  # So that any of NumPy's arrays suits another's place, as those of a GPU's pool do.
        monkeypatch.setattr(homes, "_ALIGNMENT", 16)


def scaled(array, factor=0.9, shift=0):
    """A new array that is aligned as `array` is, as those of a GPU's pool all are, but for `shift` bytes."""
    room = runtime.empty(array.nbytes + 256, numpy.uint8)
    offset = (runtime.pointer(array) + shift - runtime.pointer(room)) % 256
    return array_ops.multiply(array, factor, out=graphs.view(room, offset, array.shape, array.dtype, array.strides))


class Net(dynchain.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first, self.second, self.norm = L.Linear(8, 8), L.Linear(8, 8), L.BatchNormalization(8)

    def forward(self, x):
        return F.matmul(F.tanh(self.second(F.tanh(self.norm(self.first(x))))), self.second.W.T[::-1])


def training(run, way):
    model, optimizer = run.trained(Net(), optimizers.MomentumSGD)

    def step(x):
        optimizer.update(lambda: F.mean(model(x) ** 2))

    def in_parts(x):
        with splitting.in_parts():
            step(x)

    if way == "whole":
        return model, run.compile(step)
    run.compile(step)
    return model, in_parts if run.compiles else step


def load(model, i, held, shift=0):
    for param in model.params() if i == 5 else ():
        held.append(param.array)
        param.array = scaled(param.array, shift=shift)


def load_unaligned(model, i, held):
    load(model, i, held, 4)


def clip_for_a_while(model, i, held):
    load(model, 5 * (i < 8), held)


def swap(model, i, held):
    held += [scaled(model.first.W.array, 0.5)] * (not held)
    held[0], model.first.W.array = model.first.W.array, held[0]


def exchange(model, i, held):
    if i > 4:
        model.first.W.array, model.second.W.array = model.second.W.array, model.first.W.array


def one_after_another(model, i, held):
    params = list(model.params())
    held.append((param := params[i % len(params)]).array)
    param.array = scaled(param.array)


def state(model, i, held):
    if i > 3:
        held += model.norm.avg_mean, (moments := model.first.W.update_rule.state)["v"]
        model.norm.avg_mean, moments["v"] = map(scaled, held[-2:])


@pytest.fixture
def watched(monkeypatch):
    calls, run = [], versions.Versions.run
    monkeypatch.setattr(versions.Versions, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("way", ["whole", "in parts"])
@pytest.mark.parametrize("change", [load, load_unaligned, clip_for_a_while, swap, exchange, one_after_another, state])
def test_rebinding_costs_no_recording(place, recordings, watched, way, change):
    def program(run):
        (model, step), held = training(run, way), []
        for i, x in run.batches(16):
            step(x)
            if i > 2:
                change(model, i, held)
            elif i == 2:
                before = len(recordings), len(watched), splitting.activity.replays
        assert (len(recordings), len(watched)) == before[:2]
        assert splitting.activity.replays - before[2] == run.compiles * 13 * (1 if way == "whole" else 2)
        yield from (*model.params(), model.norm.avg_mean, *held)

    replays(place, program)
    if change in (load, clip_for_a_while):
        assert not any(each.homes.copied for each in recordings) and (recordings[0].is_plain or way != "whole")


@pytest.mark.parametrize("way", ["whole", "in parts"])
@pytest.mark.parametrize("times", [1, 4])
def test_all_shapes_let_go_of_the_old_arrays(place, recordings, way, times):
    def program(run):
        (model, step), old = training(run, way), []
        for _, x in run.batches(4):
            step(x), step(x[:4])
        before = len(recordings)
        for _, x in run.batches(times):
            old += [weakref.ref(param.array) for param in model.params()]
            load(model, 5, [])
            step(x)
        gc.collect()
        yield numpy.array([each() is None for each in old])
        step(x[:4])
        assert len(recordings) == before
        yield from model.params()

    replays(place, program)


@pytest.mark.parametrize("way", ["whole", "in parts"])
def test_exchanged_arrays_are_not_taken_for_replaced(place, recordings, way):
    """They first change places when one shape copies its arrays and the other does not, and are replaced later."""

    def program(run):
        model, step = training(run, way)
        for _, x in run.batches(4):
            step(x), step(x[:4])
        before, old = len(recordings), weakref.ref(model.first.W.array)
        for _, x in run.batches(4):
            exchange(model, 5, [])
            step(x)
        for _, x in run.batches(5):
            step(x[:4])
        load(model, 5, [])
        step(x)
        gc.collect()
        yield numpy.array(old() is None)
        step(x[:4])
        assert len(recordings) == before
        yield from model.params()

    replays(place, program)


@pytest.mark.parametrize("twice", [False, True])
def test_each_call_of_a_part_is_differentiated_with_the_weights_that_it_had(place, twice):
    def program(run):
        model, _ = run.trained(Net())
        call = run.compile(model.forward)
        for i, x in run.batches(8):
            x = dynchain.Variable(x)
            y = call(x)
            load(model, 5 * (i in (3, 5, 6)), [])
            loss = F.sum(call(y) ** 2)
            load(model, 5 * (i == 6), [])
            if twice:
                loss = F.sum(dynchain.grad([loss], [x], enable_double_backprop=True)[0] ** 2) / 1e4
            model.cleargrads()
            loss.backward()
            yield from (x.grad, model.first.W.grad, model.second.W.grad)

    assert replays(place, program) >= 10


@pytest.mark.parametrize("is_argument", [False, True])
def test_bits_are_the_eager_ones_however_an_array_is_aligned(place, is_argument):
    """A resumed run makes eagerly the call that an unbroken one replays."""
    numbers = place.send(numpy.random.RandomState(0).randn(4200).astype("f"))
    holder, one = dynchain.Variable(), place.send(numpy.ones(1, "f"))

    def step(x):
        return F.softmax(x if is_argument else holder.array).array

    def check(x):
        holder.array = None if is_argument else x
        given = x if is_argument else one
        numpy.testing.assert_array_equal(place.fetch(compiled(given)), place.fetch(step(given)))

    compiled = dynchain.compile(step)
    with dynchain.using_config("cudnn_deterministic", True):
        for start in (0, 0, 4, 8, 1, 1, 5, 0, 9, 4):
            check(numbers[start : start + 4096].reshape(4, -1))
    assert compiled.calls["replayed"] >= 7


class Scale(dynchain.FunctionNode):
    """Keeps its factor where it likes."""

    def __init__(self, wrap):
        self.wrap = wrap

    def forward(self, inputs):
        self.kept = self.wrap([inputs[1]])
        return (array_ops.multiply(*inputs),)

    def backward(self, indexes, gradients):
        return gradients[0] * self.kept[0], None


def undescribed(model, x):
    y, W = array_ops.copy(x.array), model.first.W.array
    if isinstance(y, numpy.ndarray):
        runner.run_or_defer(numpy.add, y, W, y)
    else:
        y += W
    return model(x * y)


OTHER_WAYS = {
    "a node's tuple": lambda model, x: model(Scale(tuple).apply((x, model.first.W))[0]),
    "a node's list": lambda model, x: model(Scale(list).apply((x, model.first.W))[0]),
    "forget": lambda model, x: F.tanh(F.forget(model.first, F.tanh(x))),
    "a result": lambda model, x: (model(x), model.first.W.array),
    "a view as a result": lambda model, x: (model(x), model.first.W.array[1:]),
    "undescribed work": undescribed,
}


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_no_way_to_a_weight_leads_to_its_old_array(place, way):
    def program(run):
        (model, _), forward = run.trained(Net()), OTHER_WAYS[way]
        call = run.compile(lambda x: forward(model, x))
        for i, x in run.batches(10):
            y = call(x := dynchain.Variable(x))
            y, *others = y if type(y) is tuple else (y,)
            F.sum(y * y).backward()
            yield from (y, x.grad, *others)
            load(model, 5 * (i in (3, 5, 6, 7)), [])

    assert replays(place, program) >= 7


CHANGES = {
    "new": lambda model, held: scaled(model.first.W.array),
    "unaligned": lambda model, held: scaled(model.first.W.array, shift=4),
    "held": lambda model, held: held[0],
    "tied": lambda model, held: model.second.W.array,
    "transposed": lambda model, held: scaled(model.first.W.array).T,
    "a view of the same memory": lambda model, held: model.first.W.array[:],
    "part of an argument": lambda model, held: held[1][:8],
    "a constant": lambda model, held: held[2],
    "the same": lambda model, held: model.first.W.array,
}


def test_any_array_may_take_a_weights_place(place):
    @settings(max_examples=12, deadline=None)
    @given(st.lists(st.tuples(st.sampled_from(["new", *CHANGES]), st.integers(0, 2)), min_size=6, max_size=10))
    def check(changes):
        def program(run):
            model, optimizer = run.trained(Net())
            held = [run.array(), place.send(run.rng.rand(12, 8).astype("f")), constant := run.array()]
            step = run.compile(lambda x: optimizer.update(lambda: F.mean((model(x) - constant) ** 2)))
            for change, argument in [("the same", 2)] * 2 + changes:
                model.first.W.array = CHANGES[change](model, held)
                step([held[0], held[1][4:], run.array()][argument])
                yield from (model.first.W, model.second.W, *held)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CompileWarning)
            replays(place, program)

    check()


def returns_a_twin_of_its_argument(run):
    step = run.compile(lambda x: (F.sin(x).array, copy.copy(x)))
    for _, x in run.batches():
        _, twin = step(x := dynchain.Variable(x))
        x.array = run.array()
        yield twin


def returns_twins(run):
    step = run.compile(lambda x: (y := F.sin(x), copy.copy(y)))
    for _, x in run.batches():
        y, twin = step(x)
        y.array = run.array()
        yield twin


def returns_a_twin_of_its_state(run):
    state = dynchain.Variable(run.array())
    step = run.compile(lambda x: (F.sin(x).array, copy.copy(state)))
    for _, x in run.batches():
        step(x)[1].array = x
        yield state


def rebinds_one_of_its_twins(run):
    twin = copy.copy(state := dynchain.Variable(run.array()))

    @run.compile
    def step(x):
        state.array = F.sin(x).array
        return F.cos(twin).array

    for _, x in run.batches():
        yield from (step(x), state, twin)


def is_later_given_a_twin_of_what_it_rebinds(run):
    state = dynchain.Variable(run.array())

    @run.compile
    def step(x, other):
        state.array = F.sin(x).array
        return F.cos(other).array

    for i, x in run.batches():
        yield step(x, copy.copy(state) if i > 6 else dynchain.Variable(run.array()))


@pytest.mark.parametrize(
    ("program", "fewest"),
    [
        (returns_a_twin_of_its_argument, 10),
        (returns_twins, 10),
        (returns_a_twin_of_its_state, 0),
        (rebinds_one_of_its_twins, 10),
        (is_later_given_a_twin_of_what_it_rebinds, 5),
    ],
)
def test_a_variable_and_its_shallow_copy_are_rebound_together(place, program, fewest):
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert replays(place, program) >= fewest
