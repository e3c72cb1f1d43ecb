"""Graphs and gradients that cross a step's edge, on the way in or out."""

import itertools
import types

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends import array_ops
from dynchain.compiler import CompileError, CompileWarning
from tests.compiler.running import replays


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("sought", ["global", "argument", "intermediate"])
def test_a_gradient_of_an_argument_goes_through_its_graph(place, sought, is_frozen):
    def program(run):
        x = dynchain.Variable(run.array())

        def derivative(y, other):
            return dynchain.grad([y], [x if sought == "global" else other])[0]

        step = run.compile(derivative)
        for i, scale in run.batches(5):
            y = F.tanh(h := x * scale) * (i + 1)
            y.requires_grad = not is_frozen
            yield step(y, h if sought == "intermediate" else x).array

    with pytest.warns(CompileWarning, match="graph from before"):
        replays(place, program)


def test_grad_through_the_results_of_a_training_step_is_an_error(place):
    link = L.Linear(8, 8).to_device(place.device)

    @dynchain.compile
    def step(x):
        link.cleargrads()
        (loss := F.sum(y := link(x))).backward()
        return loss, y

    for _ in range(3):
        loss, y = step(place.send(numpy.ones((2, 8), "f")))
    for output, sought in ((loss, link.W), (loss, y), (y * 2, link.W), (loss + F.sum(link.b), link.b)):
        with pytest.raises(RuntimeError, match="have no graph"):
            dynchain.grad([output], [sought])
    later = y * 2
    for sought, expected in ((y, 7), (later, 3)):
        numpy.testing.assert_array_equal(place.fetch(dynchain.grad([later * 3 + y], [sought])[0].array), expected)


@pytest.mark.parametrize("does", ["seeds", "sets", "updates"])
def test_results_keep_their_graph_unless_the_step_ran_backward(place, does):
    def program(run):
        link, optimizer = run.trained()

        def forward(x):
            if does == "updates":
                optimizer.update()
            link.cleargrads()
            if does == "sets":
                link.W.grad = F.tanh(x).array
            y = link(x)
            if does == "seeds":
                y.grad = x
            return y

        step = run.compile(forward)
        for _, x in run.batches(5):
            y = step(x)
            (y if does == "seeds" else F.sum(y * y)).backward()
            yield link.W.grad

    with pytest.warns(CompileWarning, match="later backward"):
        replays(place, program)


def test_strict_tells_of_a_gradient_of_an_argument_on_a_cpu():
    x = dynchain.Variable(numpy.ones(3, "f"))
    step = dynchain.compile(lambda y: dynchain.grad([y], [x])[0], strict=True)
    with pytest.raises(CompileError, match="graph from before"):
        for _ in range(4):
            step(x * 2)


def stored_and_returned(link, x, box):
    box.kept = link.W.grad_var
    return box.kept.array


def from_an_argument(link, x, box):
    link.W.grad = x
    return x


def from_a_buffer(link, x, box):
    array_ops.copy_into(box.buffer, link.W.grad)
    link.W.grad = box.buffer
    return box.buffer


def given_to_another(link, x, box):
    box.other.grad = link.W.grad


ALIASES = [lambda link, *_: link.W.grad, lambda link, *_: link.W.grad[1:].T, lambda link, *_: link.W.grad_var]
ALIASES += [stored_and_returned, from_an_argument, given_to_another]


@pytest.mark.parametrize(("alias", "clears"), [*itertools.product(ALIASES, [True, False]), (from_a_buffer, True)])
def test_a_gradient_is_changed_through_any_name_for_it(place, alias, clears):
    def program(run):
        link, optimizer = run.trained()
        box = types.SimpleNamespace(kept=None, buffer=run.array(), other=dynchain.Variable(run.array()))

        def gradient(x):
            if clears:
                link.cleargrads()
            F.sum(F.tanh(link(x))).backward()
            return alias(link, x, box)

        step = run.compile(gradient)
        for i, x in run.batches(8):
            array = dynchain.as_array(step(x))
            (box.other.grad if array is None else array)[...] *= 0.25
            optimizer.update()
            if not clears and i % 3 == 2:
                link.cleargrads()
            yield link.W.array

    assert replays(place, program) >= 5


def test_a_gradient_that_a_step_passes_on_outlasts_later_calls(place):
    def program(run):
        link, _ = run.trained()
        link.cleargrads()

        def accumulate(x):
            before = link.W.grad
            F.sum(F.tanh(link(x))).backward()
            return before

        step = run.compile(accumulate)
        return [step(x) for _, x in run.batches(7)][1:]

    assert replays(place, program) >= 5


def test_a_scaled_gradient_that_is_read_inside_and_assigned_outside_keeps_its_scale(place):
    def program(run):
        link, optimizer = run.trained()

        def halved(x):
            link.cleargrads()
            F.sum(F.tanh(link(x))).backward(loss_scale=8)
            return (link.W.grad_var / 2).array

        step = run.compile(halved)
        for _, x in run.batches(5):
            link.W.grad = step(x)
            optimizer.update()
            yield link.W.array

    with pytest.warns(CompileWarning, match="loss scale"):
        replays(place, program)
