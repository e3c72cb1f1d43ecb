"""A replayed call as a node of the graph, which is differentiated as its eager calls are."""

import contextlib
import copy
import types

import numpy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends import array_ops
from dynchain.compiler import CompileWarning
from tests.compiler.running import replays
from tests.compiler.trunk import Trunk, total


class Fork(Trunk):
    """Its last two outputs come from one function."""

    def __call__(self, x):
        h, a, b = super().__call__(x)
        return h, *F.split_axis(F.concat([a + b, a * b]), 2, 1)


class Frozen(Trunk):
    """Two of its outputs require no gradient, and still have their graph."""

    def __call__(self, x):
        h, a, b = super().__call__(x)
        h.requires_grad = b.requires_grad = False
        return h, a, b


def gradients(*holders):
    variables = [x for each in holders for x in (each.params() if isinstance(each, dynchain.Link) else [each])]
    return [numpy.array(numpy.nan) if x.grad is None else x.grad for x in variables]


def twice(model, call, x):
    (total(call(x)[1]) + total(call(call(x)[2])[1])).backward()


def one_output_and_then_another(model, call, x):
    _, a, b = call(x)
    total(a).backward()
    yield from gradients(model)
    total(b).backward()


def retained(model, call, x):
    h, a, _ = call(x)
    total(a).backward(retain_grad=True)
    yield from gradients(h, a)


def for_an_output(model, call, x):
    h, a, b = call(x)
    yield from dynchain.grad([total(a) + total(b)], [h, x, model.left.W])


def penalty(model, call, x):
    (slope,) = dynchain.grad([total(call(x)[1])], [x], enable_double_backprop=True)
    call(x)  # Takes the recording's memory.
    total(slope).backward()


def one_output_unchained(model, call, x):
    h, a, _ = call(x)
    h.unchain()
    total(a).backward()
    yield from gradients(h)


def trunk_unchained(model, call, x):
    _, a, b = call(x)
    a.unchain_backward()
    total(b).backward()


def seeded_by_hand(model, call, x):
    _, a, b = call(x)
    a.grad, b.grad = array_ops.copy(x.array), array_ops.copy(x.array)
    a.backward()
    yield from gradients(model, b)
    if b.grad is not None:  # A function's backward takes the gradients of all its outputs.
        b.backward()


def seeded_through_a_sibling(model, call, x):
    _, a, b = call(x)
    a.grad, b.grad = array_ops.copy(x.array), array_ops.copy(x.array)
    b.backward(retain_grad=True)
    yield from gradients(a, b)


def retained_twice(model, call, x):
    _, a, b = call(x)
    for y in (b, a):
        total(y).backward(retain_grad=True)
        yield from gradients(a, b)


def frozen_after_the_call(model, call, x):
    h, a, _ = call(x)
    h.requires_grad = False
    total(a).backward(retain_grad=True)


def thawed_after_the_call(model, call, x):
    _, _, b = call(x)
    b.requires_grad = True
    total(b).backward()


def frozen_for_a_derivative(model, call, x):
    h, a, _ = call(x)
    h.requires_grad = model.left.W.requires_grad = False
    (slope,) = dynchain.grad([total(a)], [x], enable_double_backprop=True)
    h.requires_grad = model.left.W.requires_grad = True
    total(slope).backward()


def edited_before_backward(model, call, x):
    _, a, _ = call(x)
    for array in (a.array, x.array, model.left.W.array):
        array_ops.multiply(array, 0.5, out=array)
    total(a).backward()


@pytest.mark.parametrize(
    "use",
    [
        twice,
        one_output_and_then_another,
        retained,
        for_an_output,
        penalty,
        one_output_unchained,
        trunk_unchained,
        seeded_by_hand,
        seeded_through_a_sibling,
        retained_twice,
        frozen_after_the_call,
        thawed_after_the_call,
        frozen_for_a_derivative,
        edited_before_backward,
    ],
)
@pytest.mark.parametrize("kind", [Trunk, Fork, Frozen])
@pytest.mark.filterwarnings("ignore:backward. this Variable has no graph")
def test_results_are_differentiated_as_eager_ones_are(place, kind, use):
    def program(run):
        model, _ = run.trained(kind())
        call = run.compile(model)
        for _, x in run.batches(5):
            model.cleargrads()
            yield from use(model, call, x := dynchain.Variable(x)) or ()
            yield from gradients(model, x)

    assert replays(place, program) >= 4


@settings(max_examples=settings().max_examples // 4)
@given(steps=st.lists(st.tuples(st.sampled_from("ccccbbrgdunf"), st.integers(0, 99), st.integers(0, 99)), max_size=9))
@example(steps=[("d", 0, 0), ("r", 0, 0)])
@example(steps=[("d", 0, 0), ("d", 0, 1), ("g", 0, 3)])
@example(steps=[("g", 0, 0), ("b", 2, 0)])
@example(steps=[("d", 0, 1), ("n", 2, 0), ("b", 4, 4)])
@pytest.mark.filterwarnings("ignore:backward. this Variable has no graph")
@pytest.mark.parametrize("kind", [Trunk, Fork, Frozen])
def test_random_uses_of_the_graph(place, kind, steps):
    def program(run):
        model, _ = run.trained(kind())
        call, values = run.compile(model), [dynchain.Variable(run.array())]
        call(values[0]), call(call(values[0])[0]), call(call(values[0])[0])
        model.cleargrads()
        for action, i, j in [("c", 0, 0), *steps]:
            y, other = values[-1 - i % len(values)], values[j % len(values)]
            if action == "c":
                values += call(y)
            elif action in "br":
                (total(y) + total(other)).backward(retain_grad=action == "r")
            elif action in "gd":
                (slope,) = dynchain.grad([total(y)], [other], enable_double_backprop=action == "d")
                values += [] if slope is None else [slope]
            elif action == "f":
                y.requires_grad = not y.requires_grad
            else:
                y.unchain() if action == "u" else y.unchain_backward()
            yield from (*values, *gradients(model, *values))

    replays(place, program)


def test_gradients_accumulate_whatever_was_done_to_the_earlier_ones(place):
    def program(run):
        model, _ = run.trained(Trunk())
        call = run.compile(model)
        for i, x in run.batches(10):
            total(call(x)[1 + i % 2]).backward(loss_scale=4.0 if i == 8 else None)
            yield from gradients(model)
            W = model.first.W
            if i == 3:
                W.grad_var.array = run.array()
            if i == 4:
                W.grad_var = copy.deepcopy(W.grad_var)
            if i == 5:
                W.grad_var, model.left.W.grad_var = model.left.W.grad_var, W.grad_var
            array_ops.multiply(W.grad, 0.5, out=W.grad)

    assert replays(place, program) == 9


def test_debug_mode_around_a_backward_finds_no_nan_between_the_gradients(place):
    def program(run):
        model, _ = run.trained()
        forward = run.compile(model)
        for _, x in run.batches(4):
            loss = F.sum(forward(x))
            with dynchain.using_config("debug", True):
                loss.backward()
            yield from (model.W.grad, model.b.grad)

    assert replays(place, program) == 3


def test_recurrent_state_keeps_its_graph(place):
    def program(run):
        model, optimizer = run.trained(L.LSTM(8, 8))
        call = run.compile(model)
        for i in range(6):
            if i == 4:
                model.reset_state()
            loss = sum(total(call(x)) for _, x in run.batches(3))
            model.cleargrads()
            loss.backward()
            loss.unchain_backward()
            optimizer.update()
            yield from (loss, model.h, model.lateral.W)

    assert replays(place, program) >= 13


def test_a_users_node_and_dropout_inside_a_part(place):
    class Reversal(dynchain.FunctionNode):
        def forward(self, inputs):
            self.stack = [array_ops.copy(inputs[0])]
            return (self.stack[0],)

        def backward(self, indexes, gys):
            return (gys[0] * self.stack.pop() * settings["weight"],)

    def program(run):
        model, _ = run.trained()
        call = run.compile(lambda x: Reversal().apply((F.dropout(model(x)),))[0])
        for i, x in run.batches(9):
            settings["weight"] = -1.0 - i // 4
            model.cleargrads()
            (total(call(x)) + total(call(x))).backward()
            yield from gradients(model)

    settings = {}
    with dynchain.using_config("use_cudnn", "never"):
        assert replays(place, program) == 17


class Calling(dynchain.FunctionNode):
    def __init__(self, use, held):
        self.use, self.held = use, held

    def forward(self, inputs):
        return inputs

    def backward(self, indexes, gys):
        return (gys[0] * self.use(self.held),)


def counted(table):
    table["count"] += 1
    return table["count"]


NODE_STATES = {
    "older": (counted, lambda older, given: older, True),
    "given": (counted, lambda older, given: given, False),
    "variable": (lambda x: setattr(x, "name", "seen") or 2.0, lambda older, given: given["x"], False),
    "shared": (list.pop, lambda older, given: [2.0, 3.0], True),
    "nested": (lambda x: counted(x.tables[0]), lambda *_: types.SimpleNamespace(tables=[{"count": 0}]), True),
    "iterator": (next, lambda older, given: iter((2.0, 3.0)), False),
}


@pytest.mark.parametrize("name", NODE_STATES)
def test_a_backward_changes_what_its_node_holds(place, name):
    use, make, is_replayed = NODE_STATES[name]

    def program(run):
        older = {"count": 0}

        def forward(x, given):
            held = make(older, given)
            return Calling(use, held).apply(Calling(use, held).apply((x,)))[0]

        step = run.compile(forward)
        for _, x in run.batches(6):
            F.sum(step(x := dynchain.Variable(x), given := {"count": 0, "x": x})).backward()
            yield from (x.grad, numpy.array([older["count"], given["count"], x.name == "seen"]))
            older["count"] = 0

    with contextlib.nullcontext() if is_replayed else pytest.warns(CompileWarning, match="a node holds"):
        assert (replays(place, program) >= 4) == is_replayed


@pytest.mark.parametrize("norm", [L.BatchNormalization, L.LayerNormalization])
def test_what_a_recorded_norm_has_saved_serves_eager_backward(place, norm):
    def program(run):
        model, _ = run.trained(norm(8))
        call = run.compile(model)
        for i, x in run.batches(4):
            total(call(x := dynchain.Variable(x)) * x).backward(retain_grad=i == 3)
            yield from gradients(model, x)

    assert replays(place, program) == 3


def test_forget_inside_a_part_and_around_one(place):
    def program(run):
        model, _ = run.trained()
        inner = run.compile(lambda x: F.tanh(model(x)))
        outer = run.compile(lambda x: F.forget(lambda h: F.tanh(model(h)), x))
        for _, x in run.batches(5):
            model.cleargrads()
            total(outer(F.forget(inner, inner(x))) + outer(dynchain.Variable(x))).backward()
            yield from gradients(model)

    assert replays(place, program) >= 4


@pytest.mark.parametrize("around", [lambda link: link, dynchain.Sequential, lambda link: Holder(link)])
def test_a_compiled_link_stands_in_for_the_link(place, around):
    class Scaled(Trunk):
        def __call__(self, x):
            dynchain.report({"loss": (loss := total(super().__call__(x)[1]) * self.scale)}, self)
            return loss

    def program(run):
        compiled = run.compile(Scaled())
        model, optimizer = run.trained(around(compiled))
        (reporter := dynchain.Reporter()).add_observer("main", model)
        reporter.add_observers("main", model.namedlinks(skipself=True))
        for i, x in run.batches(6):
            compiled.scale = 0.1 * (i + 1)
            with reporter:
                optimizer.update(model, x)
            yield from (*reporter.observation.values(), *model.params())
        for twin in (copy.deepcopy(model), model.copy("share"), model.copy("copy"), model):
            yield from (twin(x), numpy.array([len(path) for path, _ in twin.namedparams()]))
            for param in twin.params():
                param.array = array_ops.multiply(param.array, 0.5)

    assert replays(place, program) >= 3


class Holder(dynchain.Chain):
    def __init__(self, link):
        super().__init__(inner=link)

    def forward(self, x):
        return self.inner(x)
