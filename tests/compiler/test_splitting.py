"""Which calls of a program become parts, with its own Python between them."""

import copy
import gc
import inspect
import json
import pickle
import weakref

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import compiler, iterators, optimizers, training
from dynchain.compiler import CompileWarning
from dynchain.compiler.parts import splitting
from tests.compiler.running import Run, replays
from tests.compiler.trunk import Trunk, total


def test_a_step_with_effects_is_replayed_in_parts(place):
    def program(run):
        (model, optimizer), losses = run.trained(Trunk(), optimizers.Adam), []

        @run.compile
        def step(x):
            optimizer.update(lambda: total(model(x)[1]) * float(numpy.random.rand()))
            losses.append(float(total(model(x)[2]).item()))

        for _, x in run.batches():
            step(x)
            yield from (model.first.W, numpy.array(losses), numpy.array(model.first.W.update_rule.t))

    with pytest.warns(CompileWarning, match="not replayed whole"):
        assert replays(place, program, "partly replayed") >= 9


@pytest.mark.parametrize(("keeps_bits", "steps"), [(False, 5), (True, 4)])
def test_an_update_through_an_outdated_part_is_refused(place, keeps_bits, steps):
    run = Run(place, True)
    model, optimizer = run.trained(Trunk())
    with dynchain.using_config("cudnn_deterministic", keeps_bits), compiler.in_parts():
        for _, x in run.batches(steps):
            old = model(x)[1]
            optimizer.update(lambda: total(model(x)[1]))  # noqa: B023
        with pytest.raises(RuntimeError, match="before this optimizer's last update"):
            optimizer.update(lambda: total(old))


def test_any_updater_is_reached_and_the_summary_says_so(place, capsys):
    class Updater(training.StandardUpdater):
        def update_core(self):
            optimizer = self.get_optimizer("main")
            optimizer.update(lambda x: total(optimizer.target(x)[1]), self.get_iterator("main").next()[0])

    def weights():
        dynchain.seed(0)
        model, optimizer = (run := Run(place, False)).trained(Trunk())
        updater = Updater(iterators.SerialIterator([x for _, x in run.batches()], 1), optimizer)
        for _ in range(6):
            updater.update()
        return place.fetch(model.first.W)

    with compiler.everywhere():
        actual = weights()
    numpy.testing.assert_allclose(actual, weights(), 1e-4, 1e-5)
    assert capsys.readouterr().err == "dynchain --compile: replayed Trunk, 5 of 6 calls; SGD.update, 5 of 6 calls\n"


def test_a_small_link_is_replayed_again_after_an_evaluation(place):
    run = Run(place, True)
    model, optimizer = run.trained(dynchain.Sequential(L.Linear(8, 8), F.tanh, L.Linear(8, 8)))
    with compiler.in_parts(tallies := {}):
        for i, x in run.batches(30):
            optimizer.update(lambda x: total(model(x)), x)
            for _ in range(10 * (i == 3)):
                model(x)
    assert next(iter(tallies)).calls["replayed"] > 20


def test_a_method_may_recurse_as_deeply_as_before(place):
    class Walker(dynchain.Link):
        def walk(self, x, depth):
            return self.walk(x, depth - 1) if depth else x

    with compiler.in_parts():
        x, walker = Run(place, True).array(), Walker()
        assert all(walker.walk(x, 700) is x for _ in range(3))


@pytest.mark.parametrize("operations", [1, 8])
def test_inside_shapes_that_never_recur_only_parts_that_pay_are_tried(place, monkeypatch, operations):
    class Walker(dynchain.Link):
        def cell(self, x):
            for _ in range(operations):
                x = F.relu(x)
            return x

        def __call__(self, x, path):
            for _ in range(6):
                x = F.relu(x)
            return self.cell(x)

    tried, call = [], splitting._call
    monkeypatch.setattr(splitting, "_call", lambda *arguments: tried.append(1) or call(*arguments))
    x, walker = Run(place, True).array(), Walker()
    with compiler.in_parts(tallies := {}):
        for length in range(280):
            tried *= length != 216
            numpy.testing.assert_array_equal(place.fetch(walker(x, [None] * length)), place.fetch(x))
    (cell,) = [each for each in tallies if each.name == "Walker.cell"]
    assert cell.calls["replayed"] > 145 if operations > 1 else len(tried) <= 4 and cell.skipped < 32


def test_a_link_with_parts_is_copied_and_freed(place):
    run = Run(place, True)
    model, _ = run.trained(Trunk())
    with compiler.in_parts():
        for _, x in run.batches(3):
            total(model(x)[1]).backward()
        twins = copy.deepcopy(model), model.copy(), pickle.loads(pickle.dumps(model.left))
        twins[0].left.W.array[...] = twins[0].left.b.array[...] = 0
        assert not place.fetch(twins[0](x)[1]).any() and place.fetch(model(x)[1]).any()
    reference = weakref.ref(model)
    del model, twins, _
    gc.collect()
    assert reference() is None


def test_a_program_that_looks_at_its_link_finds_what_it_put_there(place):
    class Model(dynchain.Link):
        activation = F.relu

        def forward(self, x, scale=2):
            return F.tanh(Model.activation(x) * scale)

    model, x = Model(), place.send(numpy.ones(4, "f"))
    model.settings = {"width": 4}
    with splitting.in_parts(tallies := {}):
        for _ in range(3):
            model(x)
    assert any(tally.calls["replayed"] for tally in tallies)
    assert inspect.getfullargspec(model.forward).args == ["self", "x", "scale"] and Model.activation is F.relu
    assert json.dumps([value for value in vars(model).values() if isinstance(value, dict)]) == '[{"width": 4}]'
