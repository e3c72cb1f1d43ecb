"""Steps that read or change what an update keeps: counts, epochs, loss scales and gradients."""

import contextlib
import copy
import operator
import types

import numpy
import pytest

import dynchain
from dynchain import optimizers
from dynchain.backends import array_ops
from dynchain.compiler import CompileError, CompileWarning
from tests.compiler.running import replays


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

    with pytest.warns(CompileWarning, match=r"changes .*\.t on the host"):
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
