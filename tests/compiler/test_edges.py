"""Graphs and gradients that cross a step's edge, on the way in or out."""

import contextlib
import itertools
import types
import warnings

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


@pytest.mark.parametrize("unchained", ["loss", "h", "aside"])
def test_unchaining_a_result_cuts_those_that_lay_behind_it(place, unchained):
    def program(run):
        model, optimizer = run.trained(L.LSTM(8, 8))

        def step(x):
            model.cleargrads()
            first = model(x)
            (loss := F.sum(model(x) ** 2)).backward()
            optimizer.update()
            return {"loss": loss, "h": model.h, "c": model.c, "first": first, "aside": F.tanh(first)}

        step = run.compile(step)
        for _, x in run.batches(6):
            results = step(x)
            results[unchained].unchain_backward()
            yield numpy.array([y.creator is None for y in results.values()])
            results["loss"].unchain_backward()
            model.h.unchain_backward()
            yield results["loss"]

    assert replays(place, program) >= 3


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

    assert replays(place, program) == 4


@pytest.mark.filterwarnings("ignore:Skipping an update")
@pytest.mark.parametrize("overflowing", [0, 4])
def test_an_update_that_is_skipped_outdates_no_graph(place, overflowing):
    def program(run):
        link, optimizer = run.trained()
        optimizer.loss_scaling()
        step = run.compile(lambda x: optimizer.update(lambda: F.sum(link(x))))
        for i, x in run.batches(6):
            loss = F.sum(link(x))
            step(place.send(numpy.full((8, 8), numpy.inf, "f")) if i == overflowing else x)
            if i == overflowing:
                link.cleargrads()
                loss.backward()
                optimizer.update()
            yield link.W.array

    assert replays(place, program) >= 4


def test_a_gradient_that_is_scaled_in_place_stays_in_the_callers_buffer(place):
    def halve(rule, param):
        param.grad = array_ops.multiply(gradient := param.grad, 0.5, out=gradient)  # As `*=` does.

    def program(run):
        link, optimizer = run.trained(L.Linear(8, 8, nobias=True))
        link.W.grad, halve.call_for_each_param = (buffer := run.array()), True
        optimizer.add_hook(halve, "halve")
        step = run.compile(lambda: optimizer.update())
        for _, x in run.batches(6):
            buffer[...] = x
            step()
            yield link.W.array

    assert replays(place, program) >= 4


def test_a_part_keeps_another_steps_gradient_for_its_backward(place):
    def program(run):
        (first, optimizer), (second, _) = run.trained(), run.trained()
        train = run.compile(lambda x: optimizer.update(lambda: F.sum(F.tanh(first(x)))))
        forward = run.compile(lambda x: F.sum(F.tanh(second(x)) * first.W.grad))
        for _, x in run.batches(6):
            train(x)
            y = forward(x)
            train(run.array())
            second.cleargrads()
            y.backward()
            yield second.W.grad

    assert replays(place, program) >= 4


@pytest.mark.parametrize("shapes", [1, 2])
def test_a_graph_from_before_a_replayed_update_is_known_to_be_outdated(place, shapes):
    link = L.Linear(8, 8).to_device(place.device)
    optimizer, x = dynchain.optimizers.SGD().setup(link), place.send(numpy.ones((4, 8), "f"))
    step = dynchain.compile(lambda x: optimizer.update(lambda: F.sum(link(x))))
    for i in range(9):
        loss = F.sum(link(x))
        if is_outdated := i % 3 != 2:
            step(x[i % shapes :])
        link.cleargrads()
        loss.backward()
        with pytest.raises(RuntimeError, match="last update") if is_outdated else contextlib.nullcontext():
            optimizer.update()
    assert step.calls["replayed"] >= 4


def freeze(box):
    box.h.requires_grad = False


@pytest.mark.parametrize(
    ("use", "name", "value"),
    [
        (lambda box: box.h.requires_grad, "requires_grad", False),
        (lambda box: box.h.name, "name", "chosen"),
        (lambda box: hasattr(box.h, "tag"), "tag", 1),
        (freeze, "name", None),
    ],
)
def test_a_stored_variable_matters_even_if_its_array_does_not(place, use, name, value):
    def program(run):
        (link, _), box = run.trained(), types.SimpleNamespace(h=dynchain.Variable(run.array()))

        def forward(x):
            scale = 1.0 + bool(use(box))
            box.h = link(x) * scale

        step = run.compile(forward)
        for i, x in run.batches(7):
            before = box.h
            step(x)
            yield from (box.h, place.send(numpy.array(before.requires_grad)))
            if i == 4:
                setattr(box.h, name, value)

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        replays(place, program)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_step_finds_its_own_report_in_the_observation(place, is_given):
    def program(run):
        def given(x, found):
            dynchain.report({"total": F.sum(x)})
            return next(iter(found.values()))

        def reached(x, _):
            dynchain.report({"total": F.sum(x)})
            return observation["total"]

        step = run.compile(given if is_given else reached)
        with dynchain.Reporter().scope(observation := {}):
            return [step(x, observation if is_given else None) for _, x in run.batches(6)]

    with pytest.warns(CompileWarning, match="observation"):
        replays(place, program)


@pytest.mark.parametrize("name", ["weight", "observation"])
def test_a_step_reads_the_current_reporter(place, name):
    class Weighing(dynchain.Reporter):
        weight = 1.0

    class Environment:
        observation = None

    def program(run):
        def weight(x):
            return F.tanh(x) * dynchain.get_current_reporter().weight

        def observation(x):
            return F.tanh(namesake.observation) * dynchain.get_current_reporter().observation["weight"]

        namesake, reporter = Environment(), Weighing()
        namesake.observation = run.array()
        step = run.compile(weight if name == "weight" else observation)
        with reporter.scope(observed := {}):
            for i, x in run.batches(6):
                reporter.weight = observed["weight"] = 1.0 + i // 4
                yield step(x)

    with pytest.warns(CompileWarning, match=f"reporter's {name}"):
        replays(place, program)


def test_a_reported_argument_keeps_its_count_of_labels(place):
    step, reporter = dynchain.compile(lambda loss: dynchain.report({"loss": loss})), dynchain.Reporter()
    reporter._counts_labels, scores = True, place.send(numpy.ones((3, 2), "f"))
    with reporter, pytest.warns(CompileWarning, match="Evaluator"):
        for _ in range(5):
            step(F.softmax_cross_entropy(scores, place.send(numpy.int32([0, -1, 1]))))
            assert reporter.observation["loss"]._label_count == 2


def test_a_slice_of_changing_numbers_comes_out_with_their_values(place):
    step, x = dynchain.compile(lambda x, t: (F.tanh(x), slice(t, t + 2))), place.send(numpy.ones(4, "f"))
    slices = [step(x, t)[1] for t in range(5)]
    assert [(type(each.start), each.start) for each in slices] == [(int, t) for t in range(5)]


def test_gradients_are_reallocated_only_where_there_are_none(place):
    def program(run):
        link, optimizer = run.trained()
        step = run.compile(lambda x: (optimizer.reallocate_cleared_grads(), F.tanh(x)))
        for i, x in run.batches(7):
            link.cleargrads()
            if i < 4:
                F.sum(link(x)).backward()
            step(x)
            yield link.W.grad

    assert replays(place, program) >= 3
