"""Steps that read or change what an update keeps: counts, epochs, loss scales and gradients."""

import contextlib
import copy
import math
import operator
import types

import numpy
import pytest

import dynchain
from dynchain import optimizers
from dynchain.backends import array_ops
from dynchain.compiler import CompileError, CompileWarning
from tests.compiler.running import replays
from tests.places import PLACES


@pytest.mark.parametrize("way", ["attribute", "list", "draw"])
def test_a_rule_may_have_effects(place, way):
    def program(run):
        calls, generator = [], numpy.random.RandomState(0)

        class Rule(optimizers.SGDRule):
            calls = 0

            @property
            def lr(self):
                if way == "attribute":
                    self.calls += 1
                elif way == "list":
                    calls.append(None)
                else:
                    return generator.rand()
                return 0.1 * (self.calls + len(calls))

        model, optimizer = run.trained()
        model.W.update_rule = Rule()
        step = run.compile(lambda x: optimizer.update(lambda: dynchain.functions.sum(model(x))))
        for _, x in run.batches(8):
            step(x)
            yield model.W

    with pytest.warns(CompileWarning, match="changes .*calls on the host|random numbers"):
        replays(place, program)


NOTES = []


@pytest.mark.parametrize(
    "effect", [None, lambda rule: NOTES.append(rule.t), lambda rule: setattr(rule, "last", rule.t)]
)
def test_strict_tells_on_the_cpu_of_a_rules_effects(effect):
    class Rule(optimizers.AdamRule):
        def scalars(self):
            if effect:
                effect(self)
            return {**super().scalars(), "eps": 1e-8 * self.t}

    model = dynchain.links.Linear(4, 4)
    optimizer, model.W.update_rule = optimizers.SGD().setup(model), Rule()
    step = dynchain.compile(lambda x: optimizer.update(lambda: dynchain.functions.sum(model(x))), strict=True)
    with pytest.raises(CompileError, match=r"changes (NOTES|.*\.last) on") if effect else contextlib.nullcontext():
        for _ in range(6):
            step(numpy.ones((2, 4), "f"))


def test_the_count_of_updates_may_be_set_without_naming_it(place):
    def program(run):
        _, optimizer = run.trained()
        step = run.compile(lambda x: (setattr(optimizer, "T".lower(), 0), dynchain.as_variable(x) * 2)[1])
        for i, x in run.batches(5):
            optimizer.t += i == 4
            yield from (step(x), numpy.array(optimizer.t))

    assert replays(place, program) == 3


def test_an_epoch_that_the_step_starts_is_counted(place):
    def program(run):
        model, optimizer = run.trained()
        step = run.compile(lambda x: (optimizer.new_epoch(), model(x))[1])
        for _, x in run.batches(5):
            yield from (step(x), numpy.array(optimizer.epoch))

    with pytest.warns(CompileWarning, match="new epoch"):
        replays(place, program)


COUNT_READERS = {
    "vars": lambda optimizer: vars(optimizer)["t"],
    "__dict__": lambda optimizer: optimizer.__dict__["t"],
    "getattr": lambda optimizer: sum(getattr(optimizer, name) for name in ("t", "epoch")),
    "computed name": lambda optimizer: getattr(optimizer, "T".lower()),
    "of a rule": lambda optimizer: getattr(optimizer.target.W.update_rule, "T".lower()),
    "computed __dict__": lambda optimizer: getattr(optimizer, "__DICT__".lower())["T".lower()],
    "past the class": lambda optimizer, get=object.__getattribute__: get(optimizer, "__DICT__".lower())["T".lower()],
    "copy": lambda optimizer: getattr(copy.copy(optimizer), "T".lower()),
    "attrgetter": operator.attrgetter("target.W.update_rule.t"),
    "format": lambda optimizer: float("{0.t}".format(optimizer)),  # noqa: UP030, UP032
}


@pytest.mark.parametrize("way", COUNT_READERS)
def test_the_count_of_updates_may_be_read_without_naming_it(place, way):
    def program(run):
        (model, optimizer), read = run.trained(), COUNT_READERS[way]

        @run.compile
        def step(x):
            optimizer.update(lambda: dynchain.functions.sum(model(x)))
            return dynchain.as_variable(x) * read(optimizer)

        return (step(x) for _, x in run.batches(5))

    with pytest.warns(CompileWarning, match=r"reads .*\.t, or a rate"):
        replays(place, program)


def test_updates_are_counted_in_a_step_that_computes_names(place):
    def program(run):
        model, optimizer = run.trained(optimizer=optimizers.Adam)
        options = types.SimpleNamespace(t="forward")
        loss = lambda batch: dynchain.functions.sum(getattr(model, vars(options)["T".lower()])(batch["t"]))  # noqa: E731
        step = run.compile(lambda batch: optimizer.update(loss, batch))
        for _, x in run.batches(5):
            step({"t": x})
            yield from (model.W, numpy.array(optimizer.t))

    assert replays(place, program) == 4


def test_a_dynamic_loss_scale_may_be_read_after_the_update(place):
    def program(run):
        model, optimizer = run.trained()
        optimizer.loss_scaling(interval=2)

        @run.compile
        def step(x):
            optimizer.update(lambda: dynchain.functions.sum(model(x)))
            return dynchain.as_variable(x) * optimizer._loss_scale

        return (step(x) for _, x in run.batches(5))

    with pytest.warns(CompileWarning, match="dynamic loss scale"):
        replays(place, program)


def test_a_gradient_may_be_scaled_in_place(place):
    def program(run):
        model, optimizer = run.trained()

        @run.compile
        def step(x):
            model.cleargrads()
            dynchain.functions.sum(model(x)).backward()
            model.W.grad = array_ops.multiply(gradient := model.W.grad, 0.5, out=gradient)  # As `*=` does.
            optimizer.update()

        for _, x in run.batches(5):
            step(x)
            yield from (model.W, model.W.grad)

    assert replays(place, program) == 4


def test_whether_there_is_a_gradient_is_guarded(place):
    def program(run):
        model, _ = run.trained()

        @run.compile
        def step(x):
            scale = 1.0 if model.W.grad_var is None else 2.0
            model.cleargrads()
            loss = dynchain.functions.sum(model(x)) * scale
            loss.backward()
            return loss

        for i, x in run.batches():
            if i > 5:
                model.cleargrads()
            yield step(x)

    assert replays(place, program) > 3


def with_rate(rate):
    class Rule(optimizers.SGDRule):
        lr = property(rate)

    class Optimizer(optimizers.SGD):
        def create_update_rule(self):
            return Rule(self.hyperparam)

    return Optimizer


@pytest.mark.parametrize("followed", ["its own", "another's"])
def test_a_rule_reads_the_count_of_its_own_moment(place, followed):
    def program(run):
        model, first = run.trained(optimizer=with_rate(lambda rule: 0.1 if second.t < 6 else 0.01))
        _, second = (model, first) if followed == "its own" else run.trained()

        @run.compile
        def step(x):
            for optimizer in (first, second):
                optimizer.update(lambda: dynchain.functions.sum(optimizer.target(x)))  # noqa: B023

        for _, x in run.batches(9):
            step(x)
            yield model.W

    assert replays(place, program) == 8


@pytest.mark.parametrize("where", ["attribute", "list", "config"])
def test_a_rule_reads_what_the_step_has_set_for_it(place, where):
    def program(run):
        settings, phases = types.SimpleNamespace(phase=0, rates=[0.1, 0.1]), []
        rates = {
            "attribute": lambda rule: settings.rates[settings.phase],
            "list": lambda rule: settings.rates[len(phases)],
            "config": lambda rule: settings.rates[not dynchain.config.train],
        }
        model, optimizer = run.trained(optimizer=with_rate(rates[where]))

        @run.compile
        def step(x):
            settings.phase = 1
            phases.append("inner")
            with dynchain.using_config("train", False):
                optimizer.update(lambda: dynchain.functions.sum(model(x)))
            settings.phase = len(phases) - 1
            phases.pop()

        for i, x in run.batches(7):
            settings.rates[1] = 0.1 if i < 5 else 0.5
            step(x)
            yield model.W

    with pytest.warns(CompileWarning, match="which a rule reads"):
        replays(place, program)


def test_a_rule_may_share_its_mathematics_with_a_step_whose_number_changes(place):
    def decay(count):
        return 0.1 / math.sqrt(float(count))

    def program(run):
        model, optimizer = run.trained(optimizer=with_rate(lambda rule: decay(rule.t)))
        step = run.compile(lambda x, i: optimizer.update(lambda: dynchain.functions.sum(model(x)) * decay(i)))
        for i, x in run.batches():
            step(x, i + 1.0)
            yield model.W

    assert replays(place, program) >= 9


def test_strict_passes_two_updates_from_one_forward_pass_on_the_cpu():
    first, second = (optimizers.SGD().setup(dynchain.links.Linear(2, 2)) for _ in range(2))

    @dynchain.compile(strict=True)
    def step(x):
        y = second.target(first.target(x))
        second.update(dynchain.functions.sum, y)
        first.update(dynchain.functions.sum, -y)

    for _ in range(6):
        step(numpy.ones((1, 2), "f"))
    assert "not whole: it runs on the CPU" in step.explain()


@pytest.mark.filterwarnings("ignore:Adam's lr is deprecated")
@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("sets_the_count", [False, True])
def test_a_step_is_told_whether_it_reads_the_count_or_changes_it(at, sets_the_count):
    def reading(x):
        optimizer.update(lambda: dynchain.functions.sum(model(x)))
        return optimizer.lr

    def setting(x):
        optimizer.t += 1
        return model(x).array

    line = reading.__code__.co_firstlineno + 2
    reason = "changes optimizer.t on the host" if sets_the_count else f"reads optimizer.t, .* Adam's lr, at .*:{line},"
    with at.active(), pytest.raises(CompileError, match=reason):
        optimizer = optimizers.Adam().setup(model := dynchain.links.Linear(2, 2).to_device(at.device))
        step = dynchain.compile(setting if sets_the_count else reading, strict=True)
        for _ in range(6):
            step(at.send(numpy.ones((1, 2), "f")))


def test_a_rule_that_raises_does_so_after_the_work_before_it(place):
    def program(run):
        model, optimizer = run.trained(optimizer=with_rate(lambda rule: ([0.1] * 5)[rule.t]))
        step = run.compile(lambda x: optimizer.update(lambda: dynchain.functions.sum(model(x))))
        for i, x in run.batches(5):
            with pytest.raises(IndexError) if i == 4 else contextlib.nullcontext():
                step(x)
            yield from (place.send(numpy.array(optimizer.t)), model.W.grad)

    assert replays(place, program) == 3


@pytest.mark.parametrize("assigns", [False, True])
def test_a_hyperparameter_under_another_name(place, assigns):
    class Optimizer(optimizers.SGD):
        rate = optimizers.HyperparameterProxy("lr")

    def program(run):
        model, optimizer = run.trained(optimizer=Optimizer)

        def reading(x, rate):
            optimizer.update(lambda: dynchain.functions.sum(model(x)) * optimizer.rate)

        def assigning(x, rate):
            optimizer.rate = rate
            optimizer.update(lambda: dynchain.functions.sum(model(x)))

        step = run.compile(assigning if assigns else reading)
        for i, x in run.batches(8):
            if i == 5:
                optimizer.rate = 0.5
            step(x, 0.1 / (i + 1))
            assert type(optimizer.lr) is float
            yield model.W

    with pytest.warns(CompileWarning) if assigns else contextlib.nullcontext():
        replays(place, program)
