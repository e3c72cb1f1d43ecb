"""Products add themselves to the gradients of earlier calls, whatever happens to those in between."""

import gc

import numpy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends import array_ops
from tests.compiler.running import Run, replays


def network(run):
    return run.trained(dynchain.Sequential(L.Linear(8, 8), F.tanh, L.Linear(8, 8)))


def test_each_weights_gradient_is_added_by_its_product(place, recordings):
    """cuDNN's activation is undescribed work, which might read the earlier gradients. So those stay as they are."""

    def program(run):
        model, _ = network(run)
        step = run.compile(lambda x: F.mean(model(x) ** 2).backward())
        for _, x in run.batches(6):
            step(x)
        yield from (param.grad for param in model.params())

    assert replays(place, program) >= 3
    instructions = recordings[-1].executable.emitted.program.instructions
    in_place = [each for each in instructions if {x.buffer for x in each.reads} & {x.buffer for x in each.writes}]
    assert [each.name.startswith("matmul") for each in in_place] == [True, True] * (place.route != "cudnn")


def test_a_total_outlives_the_step_that_made_it(place):
    def program(run):
        model, _ = network(run)
        step = run.compile(lambda x: F.mean(model(x) ** 2).backward())
        for _, x in run.batches(6):
            step(x)
        del step, run.steps[:]
        gc.collect()
        yield from [run.array() for _ in range(32)]
        yield from (param.grad for param in model.params())

    runs = [Run(place, compiles).values(program) for compiles in (False, True)]
    for expected, actual in zip(*runs, strict=True):
        numpy.testing.assert_allclose(actual, expected, 1e-4, 1e-6)


ACTIONS = [*["step"] * 4, "longer", "eager", "clear", "zero", "read", "scale", "assign", "swap", "update", "returning"]


@settings(max_examples=settings().max_examples // 4)
@given(actions=st.lists(st.sampled_from(ACTIONS), max_size=14))
@example(actions=["read", "step", "step", "swap", "step", "assign", "step", "step"])
@example(actions=["longer"] * 4 + ["returning"] * 4 + ["step", "longer", "returning", "longer", "read", "step"])
@example(actions=["returning"] * 4 + ["step", "returning", "step"] + ["update", "step"] * 4)
@pytest.mark.filterwarnings("ignore::dynchain.compiler.CompileWarning", "ignore:.*zerograd")
def test_anything_may_happen_between_two_calls(place, actions):
    def program(run):
        model, optimizer = network(run)
        first, second, seen = model[0].W, model[2].W, []

        def accumulate(x, returns=False):
            earlier = first.grad if returns else None
            F.mean(model(x) ** 2).backward()
            return earlier

        step, update = run.compile(accumulate), run.compile(lambda: optimizer.update())
        for action in ["step"] * 5 + actions:
            x = run.array()
            if action in ("step", "longer", "returning"):
                seen.append(step(F.concat([x] * 4, 0).array if action == "longer" else x, action == "returning"))
            elif action == "eager":
                accumulate(x)
            elif action in ("clear", "zero"):
                model.cleargrads() if action == "clear" else model.zerograds()
            elif action == "read":
                seen.append(first.grad)
            elif action == "scale" and first.grad is not None:
                array_ops.multiply(first.grad, 0.5, out=first.grad)
            elif action == "assign":
                seen.append(x)
                first.grad = x
            elif action == "swap":
                first.grad, second.grad = second.grad, first.grad
            elif action == "update" and all(param._grad_var is not None for param in model.params()):
                update()
        yield from (x for x in (*seen, *[y for p in model.params() for y in (p, p.grad)]) if x is not None)

    replays(place, program)


@pytest.mark.parametrize("holder", ["a weight", "a result"])
def test_a_gradient_keeps_the_loss_scale_of_its_own_call(place, holder):
    def program(run):
        model, _ = network(run)

        @run.compile
        def step(x, scale):
            x = dynchain.Variable(x)
            F.mean(model(x) ** 2).backward(loss_scale=scale)
            return x

        held = []
        for scale in [8] * 4 + [4] * 4 + [8]:
            if holder == "a result":
                model.cleargrads()
            held.append(step(run.array(), scale))
        for x in held:
            F.sum(F.sin(x)).backward()
        yield from (x.grad for x in (model[0].W, *held))

    assert replays(place, program) >= 3
