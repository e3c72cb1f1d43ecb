"""A compiled step against the same step run eagerly, while each thing that it depends on changes."""

import contextlib
import types
import weakref

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import CompileError, CompileWarning
from dynchain.compiler.executable import Executable
from dynchain.utils._dtypes import as_dtype
from tests.places import KERNEL_PLACES, NUMPY

SCALE = 1.0


class Net(dynchain.Chain):
    slope = 0.1

    def __init__(self):
        super().__init__()
        self.ratio, self.state = 0.25, None
        with self.init_scope():
            self.first, self.second = L.Linear(None, 8), L.Linear(8, 4)

    def forward(self, x):
        return self.second(F.dropout(F.leaky_relu(self.first(x), self.slope), self.ratio))


class World:
    """A model, its optimizer, and the settings that a step reads."""

    def __init__(self, place, optimizer=optimizers.Adam):
        dynchain.seed(1)
        self.place, self.model = place, Net().to_device(place.device)
        self.optimizer = optimizer().setup(self.model)
        self.args, self.table, self.host = types.SimpleNamespace(beta=1.0), {"w": [1.0]}, bytearray([1])
        if place.on_gpu:  # Elsewhere a NumPy array stands for a GPU's.
            self.host = numpy.ones(1)
        self.size, self.rng = 8, numpy.random.RandomState(0)

    def batch(self):
        x, t = self.rng.rand(self.size, 8).astype("f"), self.rng.randint(0, 4, self.size).astype("i")
        return self.place.send((x, t))

    def update(self, loss):
        self.model.cleargrads()
        loss.backward()
        self.optimizer.update()
        return loss


def plain(world, x, t):
    factor = SCALE * world.args.beta * world.table["w"][0] * float(world.host[0])
    return world.update(F.softmax_cross_entropy(world.model(x), t) * factor)


def history(world, step, between, calls):
    results = []
    for i in range(calls):
        between(world, i)
        results.append(step(world, *world.batch()))
        results += [param.grad for param in world.model.params() if i % 3 == 0 and param.grad is not None]
    results += [param.array for param in world.model.params()]
    counts = [world.optimizer.t, *(param.update_rule.t for param in world.model.params())]
    return [world.place.fetch(result) for result in results], counts


def compare(place, step=plain, between=lambda world, i: None, calls=12, **options):
    """Returns the compiled step, after checking that it gave what the eager one gives."""
    compiled = dynchain.compile(step)
    expected, actual = (history(World(place, **options), each, between, calls) for each in (step, compiled))
    assert actual[1] == expected[1]
    for a, b in zip(actual[0], expected[0], strict=True):
        numpy.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
    return compiled


def replays(compiled):
    return compiled.calls["replayed"]


def test_a_step_is_replayed_from_its_second_call(place):
    assert compare(place).calls == {"replayed": 11, "partly replayed": 0, "eager": 1}


def test_explain_shows_the_program_and_its_times(place):
    world, compiled = World(place), dynchain.compile(plain)
    for _ in range(3):
        compiled(world, *world.batch())
    assert "matmul" not in compiled.explain() and "estimated" in compiled.explain(program=True)
    assert compiled.timed(world, *world.batch()).shape == () and world.optimizer.t == 4
    assert "timed one at a time" in compiled.explain(program=True)


@pytest.mark.parametrize("optimizer", [optimizers.MomentumSGD, optimizers.Adam, optimizers.AdaBound])
def test_schedules_need_no_new_capture(place, optimizer):
    def schedule(world, i):
        setattr(world.optimizer, "lr" if optimizer is optimizers.MomentumSGD else "alpha", 0.05 / (i + 1))

    assert replays(compare(place, between=schedule, optimizer=optimizer)) == 11


@pytest.mark.filterwarnings("ignore:Skipping an update")
@pytest.mark.parametrize("overflows", [(), (0, 1), (2, 6, 7)])
def test_dynamic_loss_scaling_is_replayed(place, overflows):
    def step(world, x, t):
        losses = []

        def loss():
            with dynchain.autocast("float16"):
                losses.append(F.softmax_cross_entropy(world.model(x), t) * world.factor)
            return losses[0]

        world.optimizer.update(loss)
        return losses[0]

    def between(world, i):
        if i == 0:
            world.factor = place.send(numpy.ones((), "f"))
            world.optimizer.loss_scaling(2)
            world.optimizer.add_hook(optimizer_hooks.WeightDecay(0.1))
        world.factor.fill(1e9 if i in overflows else 1)
        scales.append(world.optimizer._loss_scale)

    def results(function):
        world = World(place)
        for i in range(12):
            between(world, i)
            function(world, *world.batch())
        counts = world.optimizer.t, world.model.second.W.update_rule.t
        assert counts == (12, 12 - len(overflows))
        return [place.fetch(param) for param in world.model.params()]

    scales, compiled = [], dynchain.compile(step, strict=True)
    for actual, expected in zip(results(compiled), results(step)):
        numpy.testing.assert_allclose(actual, expected, 1e-3, 1e-4)
    assert scales[:12] == scales[12:] and replays(compiled) >= 8


@pytest.mark.parametrize("oddity", ["tied weights", "a parameter with no rule", "a second optimizer"])
def test_dynamic_loss_scaling_unscales_each_gradient_once(place, oddity):
    def results(wrapper):
        world = World(place, optimizers.SGD)
        model, head = world.model, L.Linear(4, 4).to_device(place.device)
        world.optimizer.loss_scaling()
        second = optimizers.SGD().setup(head) if oddity == "a second optimizer" else None
        with model.init_scope():
            if oddity == "tied weights":
                model.W = model.second.W
            elif second is None:
                model.head = head

        @wrapper
        def step(x, t):
            head.cleargrads()
            world.optimizer.update(lambda: F.softmax_cross_entropy(head(model(x)), t))
            if second is not None:
                second.update()

        for _ in range(6):
            step(*world.batch())
        return step, [place.fetch(param) for param in (*model.params(), *head.params())]

    (_, expected), (compiled, actual) = results(lambda step: step), results(dynchain.compile)
    for a, b in zip(actual, expected):
        numpy.testing.assert_allclose(a, b, 1e-4, 1e-5)
    assert replays(compiled)


CHANGES = {
    "link attribute": lambda w: setattr(w.model, "ratio", 0.5),
    "attribute that shadows the class's": lambda w: setattr(w.model, "slope", 0.7),
    "namespace": lambda w: setattr(w.args, "beta", 3.0),
    "nested item": lambda w: w.table["w"].__setitem__(0, -2.0),
    "host array": lambda w: w.host.__setitem__(0, 5),
    "batch size": lambda w: setattr(w, "size", 3),
    "rebound array": lambda w: setattr(w.model.second.W, "array", w.model.second.W.array * 2),
    "array in place": lambda w: w.model.second.b.array.fill(1),
    "frozen layer": lambda w: w.model.first.disable_update(),
    "own learning rate": lambda w: setattr(w.model.first.W.update_rule.hyperparam, "alpha", 0.1),
    "one rule's count": lambda w: setattr(w.model.second.W.update_rule, "t", 100),
    "new hook": lambda w: w.optimizer.add_hook(optimizer_hooks.WeightDecay(5.0)),
    "clipping": lambda w: w.optimizer.add_hook(optimizer_hooks.GradientClipping(0.01)),
    "new optimizer": lambda w: setattr(w, "optimizer", optimizers.SGD().setup(w.model)),
    "seed": lambda w: dynchain.seed(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_never_missed(place, change):
    assert replays(compare(place, between=lambda world, i: i == 6 and CHANGES[change](world), calls=14)) >= 7


@pytest.mark.parametrize("owner", ["global", "class", "config", "global config"])
def test_changes_outside_the_arguments(place, monkeypatch, owner):
    def change(world, i):
        if i in (0, 6):
            target, name, values = {
                "global": (globals(), "SCALE", (1.0, 2.0)),
                "class": (Net, "slope", (0.1, 0.6)),
                "config": (vars(dynchain.config), "train", (True, False)),
                "global config": (dynchain.global_config, "train", (True, False)),
            }[owner]
            (monkeypatch.setitem if isinstance(target, dict) else monkeypatch.setattr)(target, name, values[i == 6])

    assert replays(compare(place, between=change)) >= 6


def test_a_closure_cell_is_guarded(place):
    weight = 1.0

    def change(world, i):
        nonlocal weight
        weight = 1.0 + i // 6

    assert replays(compare(place, lambda w, x, t: w.update(F.sum(w.model(x)) * weight), change)) >= 6


def test_recurrent_state_is_carried(place):
    def step(world, x, t):
        model = world.model
        y = model(x)
        model.state = y if model.state is None else F.tanh(y + model.state)
        loss = world.update(F.softmax_cross_entropy(model.state, t))
        loss.unchain_backward()
        return loss

    assert replays(compare(place, step, lambda w, i: i == 9 and setattr(w.model, "state", None), calls=14)) >= 8


def test_gradients_accumulate_across_calls(place):
    def step(world, x, t):
        loss = F.softmax_cross_entropy(world.model(x), t)
        loss.backward()
        return loss

    def every_third(world, i):
        if i and i % 3 == 0:
            world.optimizer.update()
        if i % 3 == 0:
            world.model.cleargrads()

    assert replays(compare(place, step, every_third, calls=18)) >= 10


def test_an_argument_gets_its_gradient(place):
    def step(x):
        F.sum(x * x).backward()

    compiled = dynchain.compile(step)
    xs = [dynchain.Variable(place.send(numpy.full(3, i, "f"))) for i in range(6)]
    for x in xs:
        compiled(x)
    assert [place.fetch(x.grad)[0] for x in xs] == [0, 2, 4, 6, 8, 10] and replays(compiled) == 5


def test_reports_and_stored_results_advance(place):
    def run(wrapper):
        world = World(place)
        classifier = L.Classifier(world.model)
        classifier.compute_accuracy = place.on_gpu
        step = wrapper(lambda x, t: world.optimizer.update(classifier, x, t))
        reporter, seen = dynchain.Reporter(), []
        reporter.add_observer("main", classifier)
        for _ in range(7):
            with reporter.scope(observation := {}):
                step(*world.batch())
            seen += [*observation.values(), classifier.loss, classifier.y]
        return step, [place.fetch(value) for value in seen]

    (_, expected), (compiled, actual) = run(lambda step: step), run(dynchain.compile)
    for a, b in zip(actual, expected, strict=True):
        numpy.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
    assert replays(compiled) == 6


def test_evaluation_between_updates(place):
    world = World(place)
    train = dynchain.compile(plain)

    def predict(x):
        with dynchain.no_backprop_mode(), dynchain.using_config("train", False):
            return {"scores": world.model(x)}

    compiled = dynchain.compile(predict)
    for _ in range(7):
        x, t = world.batch()
        loss = train(world, x, t)
        actual, expected = (place.fetch(each(x)["scores"]) for each in (compiled, predict))
        # Terms near 1 are summed in another order, which a score near 0 shows.
        numpy.testing.assert_allclose(actual, expected, 1e-5, 2 * numpy.finfo("f").eps)
    assert replays(compiled) == replays(train) == 6
    with pytest.raises(RuntimeError, match="no graph"):
        loss.backward()


def counting(world, x, t):
    world.args.beta += 0.5
    return plain(world, x, t)


def host_random(world, x, t):
    return world.update(F.sum(world.model(x)) * (2.0 if numpy.random.rand() < 0.1 else 1.0))


def keeps_history(world, x, t):
    model = world.model
    model.state = dynchain.Variable(x) + (0 if model.state is None else model.state)
    return world.update(F.sum(model(x)) + F.sum(model.state))


def logs(world, x, t):
    world.table["w"].append(None)
    return plain(world, x, t)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (counting, r"changes an argument\.args\.beta"),
        (host_random, "random numbers on the host"),
        (keeps_history, r"graph from before the step .* at .*test_compile.py:\d+"),
        (logs, r"table\['w'\]"),
    ],
)
def test_what_cannot_be_captured_is_not_replayed_whole(place, step, reason):
    with pytest.warns(CompileWarning, match=reason) as caught:
        assert replays(compare(place, step)) == 0
    assert len(caught) == 1
    world, strict = World(place), dynchain.compile(step, strict=True)
    with pytest.raises(CompileError, match=reason):
        for done in range(9):  # noqa: B007
            strict(world, *world.batch())
    assert world.optimizer.t == done


def test_a_failed_capture_neither_skips_nor_repeats_an_update(place):
    def step(world, x, t):
        loss = plain(world, x, t)
        1 / (scope.recorder is None)
        return loss

    with pytest.warns(CompileWarning, match=r"test_compile.py:\d+ cannot run in a CUDA graph"):
        compare(place, step)


def test_recording_keeps_no_cleared_gradient(place, monkeypatch):
    def written(executable):
        alive.append(gradient() is not None)
        return original(executable)

    world, compiled, alive, original = World(place), dynchain.compile(plain), [], Executable.written
    compiled(world, *world.batch())
    gradient = weakref.ref(world.model.second.W.grad_var)
    monkeypatch.setattr(Executable, "written", written)  # It is asked while the recording is still open.
    compiled(world, *world.batch())
    assert alive == [False] and replays(compiled) == 1


@pytest.mark.gpu
def test_users_nodes_are_captured():
    class Cube(dynchain.Function):
        def forward(self, inputs):
            return (inputs[0] ** 3,)

        def backward(self, inputs, gradients):
            return (3 * inputs[0] ** 2 * gradients[0],)

    with KERNEL_PLACES[1].values[0].active() as place:
        assert replays(compare(place, lambda w, x, t: w.update(F.softmax_cross_entropy(Cube()(w.model(x)), t)))) == 11


UNARY = [F.tanh, F.relu, F.softmax, F.dropout, lambda h: h * 0.5 + 1, lambda h: h - F.mean(h, 0), lambda h: h[::-1]]


@settings(max_examples=6)
@given(program=st.lists(st.tuples(st.sampled_from(UNARY), st.integers(0, 9)), min_size=1, max_size=6))
def test_random_programs(place, program):
    def step(world, x, t):
        values = [world.model(x)]
        for function, other in program:
            values.append(function(values[-1]) + values[other % len(values)])
        return world.update(F.softmax_cross_entropy(values[-1], t))

    assert replays(compare(place, step, calls=6, optimizer=optimizers.MomentumSGD)) == 5


def test_on_the_cpu_a_step_just_runs():
    calls = []

    @dynchain.compile
    def step(x):
        calls.append(1)
        return F.sum(x)

    assert [step(numpy.full(2, i, "f")).item() for i in range(5)] == [0, 2, 4, 6, 8] and len(calls) == 5
    assert step.calls == {"replayed": 0, "partly replayed": 0, "eager": 5}


def prints(world, x, t):
    print(end="")
    return plain(world, x, t)


def reads_the_loss(world, x, t):
    return float(plain(world, x, t).array)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (counting, r"changes an argument\.args\.beta"),
        (host_random, "random numbers on the host"),
        (keeps_history, "graph from before the step"),
        (logs, r"table\['w'\]"),
        (prints, r"uses print at .*test_compile.py:\d+"),
        (reads_the_loss, "wait for the GPU"),
        (lambda *arguments: 1 if plain(*arguments).array > 0.5 else 0, "wait for the GPU"),
    ],
)
def test_strict_tells_on_the_cpu_what_would_not_be_replayed(step, reason):
    world, strict = World(NUMPY), dynchain.compile(step, strict=True)
    with pytest.raises(CompileError, match=reason):
        for _ in range(4):
            strict(world, *world.batch())


@pytest.mark.parametrize("step", [plain, lambda w, x, t: w.optimizer.update(w.classifier, x, t)])
def test_strict_passes_a_clean_step_on_the_cpu(step):
    world, strict = World(NUMPY), dynchain.compile(step, strict=True)
    world.classifier = L.Classifier(world.model)
    for _ in range(6):
        strict(world, *world.batch())
    assert world.optimizer.t == 6


def test_the_shortcut_sees_each_change_of_signature(place):
    def step(x, pair, factor):
        return F.relu(x) * factor + F.identity(pair[0]) * (pair[0] is pair[1]) + float(dynchain.config.train)

    compiled, (a, b, c) = dynchain.compile(step), [place.send(numpy.random.randn(4, 4).astype("f")) for _ in "abc"]
    for arguments, train in [
        ((a.T, (b, c), 2), True),
        ((a[:1], (b, c), 2), True),
        ((a, (b, b), 2), True),
        ((a, (b, c), 3), True),
        ((a, (b, c), 2), False),
    ]:
        for _ in range(4):
            compiled(a, (b, c), 2)
        with dynchain.using_config("train", train) if not train else contextlib.nullcontext():
            numpy.testing.assert_array_equal(place.fetch(compiled(*arguments)), place.fetch(step(*arguments)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("writes", [False, True])
def test_reading_a_half_precision_gradient_leaves_its_sum_alone(place, dtype, writes):
    w = dynchain.Parameter(place.send(numpy.ones(3, as_dtype(dtype))))
    step, forward = dynchain.compile(lambda x: F.sum(w * x).backward()), dynchain.compile(lambda x: x * w.array)
    expected = numpy.zeros(3)
    for i in range(24):
        step(x := place.send(numpy.full(3, 1 if i else 4096, w.dtype)))
        expected += 1 if i else 4096
        gradient = w.grad
        numpy.testing.assert_array_equal(place.fetch(gradient).astype("f"), expected.astype(w.dtype).astype("f"))
        if writes:
            forward(x)
            gradient[0] = expected[0] = i
    assert replays(step) >= 8


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (F.tanh, None),
        (lambda x: x * x.rank, "look into a graph"),
        (lambda x: types.SimpleNamespace(y=x), "is new"),
    ],
)
def test_strict_on_the_cpu_judges_a_function_in_the_middle_of_a_graph(function, reason):
    strict = dynchain.compile(function, strict=True)
    with pytest.raises(CompileError, match=reason) if reason else contextlib.nullcontext():
        for _ in range(4):
            strict(F.relu(dynchain.Variable(numpy.ones(4, "f"))))
