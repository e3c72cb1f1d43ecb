"""Whole programs, ordinary and awkward, with their step compiled and not. The two must agree."""

import collections
import copy
import functools
import itertools
import logging
import queue
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import iterators, optimizer_hooks, optimizers, serializers, training
from dynchain.backends import array_ops
from dynchain.compiler import CompileWarning
from dynchain.optimizer_hooks._elementwise import exponential_decay_noise
from dynchain.training import extensions
from tests.compiler.running import replays


def loss_of(model, x):
    return F.mean(model(x) ** 2)


def adversaries(run):
    (generator, first), (critic, second) = run.trained(), run.trained()

    class Updater(training.StandardUpdater):
        @run.compile
        def step(self, x):
            fake = generator(x)
            self.get_optimizer("critic").update(lambda: loss_of(critic, fake) - loss_of(critic, x))
            self.get_optimizer("main").update(loss_of, critic, fake)

    updater = Updater(iterators.SerialIterator([0], 1), {"main": first, "critic": second})
    for i, x in run.batches():
        if i == 6:
            updater._optimizers["main"] = optimizers.SGD(0.5).setup(generator)
        updater.step(x)
        yield from (generator.W, critic.W, critic.b.grad)


def truncated_backprop(run):
    model, optimizer = run.trained(L.LSTM(8, 8))

    @run.compile
    def step(xs):
        loss = sum(loss_of(model, x) for x in xs)
        model.cleargrads()
        loss.backward()
        loss.unchain_backward()
        optimizer.update()
        return loss

    for i, x in run.batches(14):
        if i % 5 == 0:
            model.reset_state()
        yield from (step([x, run.array()]), model.h, model.c)


def averaged_and_rebound_weights(run):
    model, optimizer = run.trained()
    average = copy.deepcopy(model)

    @run.compile
    def step(x):
        optimizer.update(loss_of, model, x)
        for param, mean in zip(model.params(), average.params()):
            param.array = (param * 0.9).array
            array_ops.copy_into(mean.array, (mean * 0.5 + param * 0.5).array)

    for _, x in run.batches():
        step(x)
        yield from (model.W, average.W)


def snapshot_loaded_between_calls(run):
    model, optimizer = run.trained(optimizer=optimizers.Adam)
    step = run.compile(functools.partial(optimizer.update, loss_of, model))
    for i, x in run.batches():
        step(x)
        if i == 4:
            saved = [copy.deepcopy(serializers.serialize(each)) for each in (model, optimizer)]
        for each, arrays in zip((model, optimizer), saved) if i == 7 else ():
            serializers.NpzDeserializer(arrays).load(each)
        yield from (model.W, numpy.array(optimizer.t))


def gradients_edited_between_two_steps(run):
    model, optimizer = run.trained()
    differentiate = run.compile(lambda x: (model.cleargrads(), loss_of(model, x).backward()))
    for i, x in run.batches():
        differentiate(x)
        if i % 2:
            model.W.grad[:4] = 0
        optimizer.update()
        yield model.W


def exception_and_threads(run):
    (model, optimizer), settings = run.trained(), types.SimpleNamespace(fails=False)

    @run.compile
    def step(x):
        optimizer.update(loss_of, model, x)
        if settings.fails:
            raise KeyError("on purpose")

    for i, x in run.batches():
        settings.fails = i in (2, 6)
        with ThreadPoolExecutor(1) as pool:
            yield from (numpy.array(bool(pool.submit(step, x).exception())), model.W)


def write_only_variable(run):
    latest = dynchain.Variable(run.array())

    @run.compile
    def step(x):
        latest.array = F.relu(x).array

    for _, x in run.batches():
        step(x)
        yield latest


def reads_only_a_gradient(run):
    holder = dynchain.Variable(run.array(), grad=run.array())
    step = run.compile(lambda x: F.add(x, holder.grad))
    step(run.array())
    for i, x in run.batches(14):
        if i == 4:
            holder.grad = run.array()
        if i == 9:
            holder.grad_var.array = run.array()
        yield step(x)


def stores_its_argument(run):
    seen, same = types.SimpleNamespace(x=None), run.array()

    @run.compile
    def step(x):
        seen.x = x
        return F.relu(x)

    for i, x in run.batches():
        yield from (step(x if i % 2 and i > 5 else same), seen.x)


def two_states_that_start_as_one(run):
    state = types.SimpleNamespace()

    @run.compile
    def step(x):
        state.a, state.b = F.add(state.a, x).array, F.add(state.b, state.b).array

    for i, x in run.batches(14):
        if i < 6:
            state.a = state.b = run.array()
        step(x)
        yield from (state.a, state.b)


def returns_a_view_of_state(run):
    model, optimizer = run.trained()
    step = run.compile(lambda x: (optimizer.update(loss_of, model, x), model.W.array[:4])[1])
    for _, x in run.batches():
        step(x)[...] = 1
        yield model.W


def returns_a_variable_with_its_gradient(run):
    model, _ = run.trained()

    @run.compile
    def saliency(batch):
        x = dynchain.Variable(batch["x"])
        model.cleargrads()
        loss_of(model, x).backward()
        return x

    yield from (saliency(collections.OrderedDict(x=x)).grad for _, x in run.batches())


def attributes_named_like_the_optimizers(run):
    class Scaled(L.Linear):
        t = alpha = 2.0

        def forward(self, x):
            return super().forward(x) * self.t + self.alpha

    model, optimizer = run.trained(Scaled(8, 8), optimizers.Adam)
    step = run.compile(lambda x: optimizer.update(loss_of, model, x))
    for i, x in run.batches():
        optimizer.alpha = 0.1 / (i + 1)
        step(x)
        yield model.W


def sets_its_learning_rate(run):
    model, optimizer = run.trained()

    @run.compile
    def step(x):
        optimizer.lr = 0.1
        optimizer.update(loss_of, model, x)

    for i, x in run.batches():
        if i == 6:
            optimizer.lr = 5.0
        step(x)
        yield model.W


def reads_running_statistics(run):
    norm, _ = run.trained(L.BatchNormalization(8))
    step = run.compile(lambda x: (norm(x), array_ops.copy(norm.avg_mean))[1])
    for _, x in run.batches():
        with dynchain.no_backprop_mode():
            yield step(x)


def trainer_with_an_evaluator(run):
    layers = L.Linear(None, 8), L.BatchNormalization(8), F.relu, lambda h: F.dropout(h, 0.25), L.Linear(4)
    model, optimizer = run.trained(L.Classifier(dynchain.Sequential(*layers)), optimizers.Adam)
    model.compute_accuracy, device = run.place.on_gpu, run.place.device
    data = dynchain.datasets.TupleDataset(run.rng.rand(32, 8).astype("f"), run.rng.randint(0, 4, 32).astype("i"))
    updater = training.StandardUpdater(
        iterators.SerialIterator(data, 8), optimizer, device=device, compile=run.compiles
    )
    run.steps.append(updater._update)
    batches = iterators.SerialIterator(data, 8, repeat=False, shuffle=False)
    with tempfile.TemporaryDirectory() as out:
        trainer = training.Trainer(updater, (3, "epoch"), out)
        trainer.extend(extensions.Evaluator(batches, model, device=device, eval_func=run.compile(model)))
        trainer.extend(extensions.ExponentialShift("alpha", 0.9))
        trainer.extend(report := extensions.LogReport())
        trainer.run()
    return [numpy.array([entry["main/loss"], entry["validation/main/loss"]]) for entry in report.log]


def passes_state_on_without_reading_it(run):
    recent = collections.deque([dynchain.as_variable(run.array()) for _ in range(3)], 3)

    @run.compile
    def step(x):
        oldest = recent[0]
        recent.append(F.relu(x))
        return oldest

    for _, x in run.batches():
        yield from (step(x), *recent)


def frozen_by_hand(run):
    model, optimizer = run.trained()
    step = run.compile(lambda x: optimizer.update(loss_of, model, x))
    for i, x in run.batches():
        model.W._requires_grad = i < 6
        step(x)
        yield model.W


def argument_with_a_constant_graph(run):
    model, optimizer = run.trained()
    step = run.compile(lambda x: optimizer.update(loss_of, model, x))
    for _, x in run.batches():
        step(F.relu(x))
        yield model.W


def a_new_reporter_for_each_call(run):
    model, _ = run.trained()

    @run.compile
    def evaluate(x):
        with dynchain.no_backprop_mode():
            dynchain.report({"loss": loss_of(model, x)}, model)

    for i, x in run.batches():
        with dynchain.Reporter() as reporter:
            reporter.add_observer(name := "early" if i < 6 else "late", model)
            evaluate(x)
        yield reporter.observation[f"{name}/loss"]


@pytest.mark.parametrize(
    "program",
    [
        adversaries,
        truncated_backprop,
        averaged_and_rebound_weights,
        snapshot_loaded_between_calls,
        gradients_edited_between_two_steps,
        exception_and_threads,
        write_only_variable,
        reads_only_a_gradient,
        stores_its_argument,
        two_states_that_start_as_one,
        returns_a_view_of_state,
        returns_a_variable_with_its_gradient,
        attributes_named_like_the_optimizers,
        sets_its_learning_rate,
        reads_running_statistics,
        trainer_with_an_evaluator,
        passes_state_on_without_reading_it,
        frozen_by_hand,
        argument_with_a_constant_graph,
        a_new_reporter_for_each_call,
    ],
)
def test_ordinary_programs_replay(place, program):
    assert replays(place, program) >= 5


def two_learning_rates(run):
    model, optimizer = run.trained()

    @run.compile
    def step(x):
        for optimizer.lr in (0.3, 0.01):
            optimizer.update(loss_of, model, x)

    for _, x in run.batches():
        step(x)
        yield model.W


def state_in_an_argument(run):
    state = {"sum": run.array()}
    step = run.compile(lambda x, state: state.update(sum=F.add(x, state["sum"]).array))
    for _, x in run.batches():
        step(x, state)
        yield state["sum"]


def argument_that_is_state(run):
    model, optimizer = run.trained()
    step = run.compile(lambda x: (optimizer.update(loss_of, model, x), F.relu(x))[1])
    for i, x in run.batches():
        yield step(model.W.array[...] if i in (6, 7) else x)


def batches_from_the_updater(run):
    model, optimizer = run.trained()
    batches = iterators.SerialIterator([x for _, x in run.batches()], 1, shuffle=False)
    updater = training.StandardUpdater(
        batches, optimizer, lambda batch, device: batch[0], loss_func=lambda x: loss_of(model, x)
    )
    step = run.compile(updater.update_core)
    for _ in range(9):
        step()
        yield model.W


def drawing(make):
    def program(run):
        draw = make()
        step = run.compile(lambda x: dynchain.as_variable(x) * (draw() // 7))
        yield from (step(x) for _, x in run.batches())

    return program


def filled_queue():
    numbers = queue.Queue()
    for i in range(12):
        numbers.put(i)
    return numbers.get


def logs(run):
    step = run.compile(lambda x: (logging.getLogger(__name__).error("a step"), F.relu(x))[1])
    yield from (step(x) for _, x in run.batches())


def sets_config(run):
    step = run.compile(lambda x: (setattr(dynchain.config, "train", False), F.relu(x))[1])
    for _, x in run.batches():
        with dynchain.using_config("train", True):
            yield from (step(x), F.dropout(x))


def noisy_gradients(run):
    model, optimizer = run.trained()
    # Without `xp`, it draws on the device even where NumPy's arrays stand for a GPU's.
    optimizer.add_hook(optimizer_hooks.GradientNoise(1.0, lambda xp, *rest: exponential_decay_noise(None, *rest)))
    step = run.compile(lambda x: optimizer.update(loss_of, model, x))
    for _, x in run.batches():
        step(x)
        yield model.W


def finetunes(run):
    model, _ = run.trained(L.BatchNormalization(8))
    step = run.compile(lambda x: model(x, finetune=True).array)
    for _, x in run.batches():
        yield from (step(x), model.avg_mean)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (two_learning_rates, "hyperparameter"),
        (state_in_an_argument, "changes an argument"),
        (argument_that_is_state, r"shares memory with model\.W"),
        (batches_from_the_updater, "iterator"),
        (drawing(lambda: itertools.count().__next__), "iterator"),
        (drawing(filled_queue), "lock"),
        (logs, r"logs at .*test_programs"),
        (noisy_gradients, r"reads .*\.t, or a rate"),
        (sets_config, "leaves config changed"),
        (finetunes, r"changes model\.N"),
    ],
)
def test_awkward_programs_run_eagerly_with_a_warning(place, program, reason):
    with pytest.warns(CompileWarning, match=reason) as caught:
        replays(place, program)
    assert len(caught) == 1


@pytest.mark.gpu
def test_a_step_on_the_cpu_just_runs_beside_a_gpu():
    dynchain.get_device(0).send(numpy.ones(1))
    step = dynchain.compile(F.sum, strict=True)
    assert [step(numpy.full(2, i, "f")).item() for i in range(20)] == list(range(0, 40, 2))
    assert step.calls["eager"] == 20
