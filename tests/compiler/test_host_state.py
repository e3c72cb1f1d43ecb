"""Programs that read and change the host's state in every way, in a step and between its calls, equal eager ones."""

import functools
import gc
import sys
import types
import warnings
from unittest import mock

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler import CompileWarning, recording
from tests.compiler.running import replays


class OnHost(numpy.ndarray):
    """Where NumPy's arrays stand for a GPU's, these stand for NumPy's."""


PRELUDE = """
import array, collections, copy, csv, dataclasses, enum, functools, io, itertools, math, operator, os, random
import threading, types
import numpy, dynchain

class Node:
    def __init__(self, value):
        self.__dict__["_value"] = {k: Node(v) for k, v in value.items()} if isinstance(value, dict) else [value]
    def __getitem__(self, key):
        node = self._value[key]
        return node if isinstance(node._value, dict) else node._value[0]
    def __setitem__(self, key, value):
        self._value[key]._value[0] = value
    __getattr__, __setattr__ = __getitem__, __setitem__

class Wrapping(dict):
    def __getitem__(self, key):
        return super().__getitem__(key)[0]
    def __setitem__(self, key, value):
        super().__setitem__(key, [value])

class Thing:
    shared = 1.0
    @property
    def doubled(self):
        return self.half * 2
    @doubled.setter
    def doubled(self, value):
        self.half = value / 2

@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0

class Layer(dynchain.Link):
    def forward(self, y):
        return y * getattr(self, "ra" + "te".lower())

class Mode(enum.Enum):
    ONLY = 1

def make_cell():
    value = 1.0
    def get():
        return value
    return get, get.__closure__[0]

def reloaded(default=1.0):
    return default

def other(default=1.0):
    return default + 1

@functools.lru_cache(2)
def cached(key):
    return [plain + key]

@functools.cache
def settings():
    return {"rate": 1.0}

plain, whole = 1.0, 1
config = Node({"train": {"loss": {"kl": {"weight": 1.0}}}})
wrapping, thing, slotted, layer, local = Wrapping(key=[1.0]), Thing(), Slotted(), Layer(), threading.local()
thing.half = thing.own = layer.rate = local.value = Mode.ONLY.weight = other.count = 1.0
table, numbers, packed = {"a": 1.0, "b": 2.0}, [1.0] * 5000, array.array("d", [1.0])
large, wide = on_host(numpy.ones(2000)), dict.fromkeys(range(300), 1.0)
deep = [1.0]
for _ in range(20):
    deep = [deep]
queue, counts = collections.deque([1.0, 2.0], 2), collections.defaultdict(float)
module, space = types.ModuleType("module"), types.SimpleNamespace(value=1.0)
module.value = 1.0
in_cell, cell = make_cell()
counter, generator, members, log, text = itertools.count(), random.Random(0), set(), [], io.StringIO()
writer, fetch, take = csv.writer(text), getattr, operator.attrgetter("own")
os.environ["A_WEIGHT"] = "1"
numpy.random.seed(0)
"""
PLACES = [
    *("plain", "whole", "config['train']['loss']['kl']['weight']", "config.train.loss.kl.weight", "wrapping['key']"),
    *("thing.own", "thing.doubled", "Thing.shared", "slotted.value", "layer.rate", "local.value", "Mode.ONLY.weight"),
    *("other.count", "table['a']", "numbers[4321]", "packed[0]", "large[1234]", "wide[7]", "deep" + "[0]" * 21),
    "settings()['rate']",
    *("queue[0]", "counts['new']", "module.value", "space.__dict__['value']", "cell.cell_contents"),
]
VALUES = [
    *("float(os.environ['A_WEIGHT'])", "reloaded()", "cached(0)[0]", "in_cell()", "thing.shared", "len(members)"),
    *("next(iter(table.values()))", "fetch(thing, 'ow' + 'n'.lower())", "take(thing)", "copy.copy(slotted).value"),
    *("hasattr(thing, 'extra')", "sum(numbers) / 5000", "float(large.sum()) / 2000", "vars(space)['value']"),
]
UNPREDICTABLE = ["next(counter) // 5", "generator.random()", "numpy.random.rand()", "max(map(next, [counter])) // 5"]
CHANGES = [
    *("os.environ['A_WEIGHT'] += '1'", "reloaded.__code__ = other.__code__", "reloaded.__defaults__ = (3.0,)"),
    *("cached.cache_clear()", "cached(1), cached(2)", "table['a'] = table.pop('a')", "thing.shared = 4.0"),
    *("thing.extra = 1", "members.add(len(log))", "queue.rotate()", "log.append(1)", "writer.writerow([1])"),
    *("print(1, file=text)", "large[:] += 1", "numbers.reverse()", "space.__dict__.update(value=5.0)"),
    "thing.__class__ = type('Other', (Thing,), {'shared': 7.0})",
]

places = st.sampled_from(PLACES)
values = st.one_of(places, places, st.sampled_from(VALUES))
uses = st.one_of(
    st.builds("y = y * float({})".format, st.one_of(values, values, values, st.sampled_from(UNPREDICTABLE))),
    st.builds("y = y * ({} / 2 + 1)".format, values),
    st.builds("y = y * math.exp(-abs({}))".format, values),
    st.builds("y = y * 2.0 if {} > 2 else y".format, values),
    st.builds("if {} > 2:\n        y = y * 3.0".format, values),
    st.builds("y = y * (float({}) if {} > 2 else float({}))".format, values, values, values),
    st.just("y = layer(y)"),
)
changes = st.one_of(
    st.builds("{} += 1".format, places),
    st.builds("{} = 3.0".format, places),
    st.builds("{0} = max({0}, {1})".format, places, values),
    st.sampled_from(CHANGES),
)
rare_changes = st.builds("if {} > 2:{}{}".format, values, st.sampled_from([" ", "\n        "]), changes)


def outcome(place, wrap, body, between):
    source = PRELUDE + "def step(y):\n    global plain, whole\n    " + "\n    ".join([*body, "return y"])
    scope = {"on_host": lambda array: array if place.on_gpu else array.view(OnHost)}
    host_types = runtime.host_types or (OnHost,)
    with mock.patch.dict("os.environ"), mock.patch.dict(vars(runtime), host_types=host_types):
        exec(source, scope)
        step, results = wrap(scope["step"]), []
        for statements in between:
            exec("\n".join(statements), scope)
            with dynchain.no_backprop_mode():
                results.append(place.fetch(step(dynchain.Variable(place.send(numpy.ones(4, "f")))))[0])
        state = [float(eval(text, scope)) for text in PLACES + VALUES + UNPREDICTABLE]
    return step, results, [*state, scope["log"], scope["text"].getvalue()]


def require_eager_outcome(place, body, between):
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        step, results, state = outcome(place, dynchain.compile, body, between)
    _, expected, expected_state = outcome(place, lambda step: step, body, between)
    numpy.testing.assert_allclose(results, expected, 1e-5, 1e-30)
    assert state == expected_state
    return step.calls


@settings(max_examples=3 * settings().max_examples)
@given(data=st.data(), body=st.lists(st.one_of(uses, uses, uses, changes, rare_changes), min_size=1, max_size=4))
def test_random_programs_equal_eager_ones(place, data, body):
    # Most changes should be to what the step reads.
    near = [f"{each} {how}" for each in PLACES if each in "".join(body) for how in ("+= 1", "= 1.0", "*= -1")]
    statement = st.one_of(changes, st.sampled_from(CHANGES), *[st.sampled_from(near)] * (2 if near else 0))
    between = data.draw(st.lists(st.one_of(st.just([]), st.lists(statement, max_size=2)), min_size=10, max_size=14))
    require_eager_outcome(place, body, between)


ARRAYS = ["s.a", "s.b", "s.items[0]", "s.table['k']", "s.pair[0]", "s.v.array", "s.link.W.array"]
arrays, targets = st.sampled_from([*ARRAYS, "x", "z"]), st.sampled_from([x for x in ARRAYS if x != "s.pair[0]"])
array_changes = st.one_of(
    st.builds("{} = add({}, {})".format, targets, arrays, arrays),
    st.builds("{} = {}".format, targets, arrays),
    st.builds("{} = {}[...]".format, targets, arrays),
    st.builds("add({0}, {1}, out={0})".format, arrays, arrays),
    st.builds("s.pair = {}, s.pair[0]".format, arrays),
    st.builds("s.items = [{}]".format, arrays),
    st.builds("s.v = dynchain.Variable(add({}, 0.0))".format, arrays),
    st.builds("s.link.cleargrads(); F.sum(s.link.W * {}).backward()".format, arrays),
    st.builds("F.sum(s.v * s.link.W * {}).backward()".format, arrays),
    st.builds("x = add(x, 1.0) if {} is {} else x".format, arrays, arrays),
    st.sampled_from(["s.optimizer.update()", "s.link.cleargrads()", "s.v.cleargrad()", "s.last = s.v", "s.last = x"]),
)


@settings(max_examples=settings().max_examples // 2)
@given(
    body=st.lists(array_changes, min_size=1, max_size=4),
    result=arrays,
    between=st.lists(st.one_of(st.just([]), st.lists(array_changes, max_size=2)), min_size=7, max_size=9),
    given=st.lists(st.sampled_from(["x", "x", "x", "z", "s.a", "s.b[...]"]), min_size=9, max_size=9),
)
def test_random_programs_that_move_and_change_arrays(place, body, result, between, given):
    def program(run):
        s = types.SimpleNamespace(
            a=run.array(), b=run.array(), items=[run.array()], table={"k": run.array()}, last=None
        )
        s.pair, s.v, (s.link, s.optimizer) = (run.array(), None), dynchain.Variable(run.array()), run.trained()
        scope = {"s": s, "add": array_ops.add, "F": F, "dynchain": dynchain}
        exec("def step(x, z):\n " + "\n ".join([*body, f"return {result}"]), scope)
        step = run.compile(scope["step"])
        for statements, argument in zip(between, given):
            scope |= {"x": run.array(), "z": run.array()}
            exec("\n".join(statements), scope)
            before = [eval(text, scope) for text in (*ARRAYS, "x", "z")]
            after = [step(eval(argument, scope), scope["z"]), *[eval(text, scope) for text in ARRAYS]]
            yield from (*before, *after, numpy.array([[a is b for a in before + after] for b in after]))
            yield from [numpy.array(0) if x is None else x for x in (s.last, s.v.grad, s.link.W.grad)]

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        replays(place, program)


def test_every_place_is_guarded_and_none_stops_a_replay(place):
    for each in PLACES:
        between = [[], [], [], [f"{each} += 1"], [], [], []]
        assert require_eager_outcome(place, [f"y = y * float({each})"], between)["replayed"] >= 4, each


def test_every_indirect_value_is_guarded_and_none_stops_a_replay(place):
    everything = [*[f"{each} += 1" for each in PLACES], *CHANGES]
    for each in VALUES:
        between = [[], [], [], [], everything, [], [], []]
        assert require_eager_outcome(place, [f"y = y * float({each})"], between)["replayed"] >= 4, each


@pytest.mark.parametrize("change", ["writer.writerow([1])", "large[3] += 1", "numbers[9] += 1", "log.append(1)"])
def test_an_effect_on_the_host_happens_in_every_call(place, change):
    assert require_eager_outcome(place, [change, "y = y * 2.0"], [[]] * 6)["replayed"] == 0


def test_an_effect_on_a_new_path_happens_once(place):
    body = ["y = y * 2.0", "if whole > 2:\n        print(1, file=text)"]
    assert require_eager_outcome(place, body, [[], [], [], ["whole = 3"], ["whole = 1"], []])["replayed"] == 4


@pytest.mark.parametrize(
    "line",
    [
        "if whole > 2: print(1, file=text)",
        "if plain and not whole % 3: writer.writerow([1])",
        "if members is None or whole == 3: log.append(numpy.random.rand())",
        "if table['a'] != space.value: print(1, file=text)",
        "whole > 2 and print(1, file=text)",
        "y = y * (generator.random() if thing.own > 2 else 2.0)",
    ],
)
def test_what_a_line_skips_is_no_part_of_the_step(place, line):
    on, off = ([f"whole = thing.own = table['a'] = {value}"] for value in (3, 1))
    between = [off, [], [], [], on, off, []]
    assert require_eager_outcome(place, ["y = y * 2.0", line], between)["replayed"] == 5


@pytest.mark.parametrize("xp", ["dynchain.backend.get_array_module(1)", "layer.xp", "layer.device.xp"])
def test_an_xp_that_is_numpy_draws_in_every_call(place, xp, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", sys.modules.get("cupy", types.ModuleType("cupy")))
    assert require_eager_outcome(place, [f"y = y * {xp}.random.rand()"], [[]] * 5)["replayed"] == 0


@pytest.mark.parametrize(("owner", "lost"), [("module", "spare"), ("Thing", "spare"), ("dynchain", None)])
def test_a_name_comes_as_another_goes(place, owner, lost):
    first, change = ([f"{owner}.{lost} = 1"], [f"del {owner}.{lost}"]) if lost else ([], [])
    between = [first, [], [], [*change, f"{owner}.gain = 2.0"], [], [], [f"del {owner}.gain"]]
    assert require_eager_outcome(place, [f"y = y * getattr({owner}, 'gain', 1.0)"], between)["replayed"] >= 4


def test_the_defaults_of_a_librarys_function_are_guarded(place):
    setting = "dynchain.functions.leaky_relu.__defaults__ = ({},)".format
    between = [[], [], [], [setting(0.5)], [], [], [setting(0.2)]]
    assert require_eager_outcome(place, ["y = dynchain.functions.leaky_relu(-y)"], between)["replayed"] >= 4


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("line", ["y = y * float(numpy.matlib.rand(1)[0, 0])", "large.dump(os.devnull); y = y * 2.0"])
def test_only_the_listed_parts_of_numpy_are_trusted(place, line):
    assert require_eager_outcome(place, [line], [["import numpy.matlib"], [], [], []])["replayed"] == 0


def test_another_threads_draws_are_not_the_steps(place):
    def draw(*arguments):
        numpy.random.rand()
        return empty(*arguments)

    step, x, empty = dynchain.compile(lambda x: F.relu(x), strict=True), place.send(numpy.ones(4, "f")), runtime.empty
    # As from another thread, the draws come in the middle of the step, from code that is none of its own.
    draw = type(draw)(draw.__code__.replace(), {"__name__": "numpy", "numpy": numpy}, closure=draw.__closure__)
    with mock.patch.dict(vars(runtime), empty=draw):
        for _ in range(4):
            step(x)
    assert step.calls["replayed"] == 3


def test_a_spoilt_recording_costs_one_eager_call_and_undoes_no_other_threads_work(place, monkeypatch):
    def deliver(*arguments):
        shared.weight = 5.0
        monkeypatch.undo()
        raise RuntimeError("the capture has been spoilt")

    shared, x = (
        types.SimpleNamespace(weight=1.0),
        dynchain.Variable(place.send(numpy.ones(4, "f")), requires_grad=False),
    )
    step = dynchain.compile(lambda x: x * shared.weight)
    monkeypatch.setattr(recording, "deliver", deliver)
    assert [place.fetch(step(x))[0] for _ in range(4)] == [1, 5, 5, 5] and step.calls["eager"] == 2


def test_what_is_written_to_an_argument_stays_there(place):
    def program(run):
        step = run.compile(lambda x, best: (array_ops.copy_into(best, F.maximum(best, x).array), None)[1])
        best = run.array()
        for i, x in run.batches():
            step(array_ops.multiply(x, 1.0 if i > 3 else 0.0), best if i % 2 else best.T)
            yield best

    assert replays(place, program) == 10


def test_arguments_that_share_memory_see_each_others_writes(place):
    def program(run):
        step = run.compile(lambda a, b: (array_ops.add(a, 1.0, out=a), F.relu(b).array, b[1:])[1:])
        for i, x in run.batches():
            y, view = step(x[:6], x[2:] if i > 3 else run.array()[2:])
            array_ops.add(view, 1.0, out=view)
            yield from (y, x, view)

    assert replays(place, program) >= 9


def test_settings_of_one_value_are_told_apart_by_their_names(place):
    def program(run):
        step = run.compile(lambda x: F.relu(x) * getattr(dynchain.config, "gain", 1.0))
        for i, x in run.batches(8):
            with mock.patch.dict(vars(dynchain.global_config), {"gain" if i < 5 else "other": 2.0}):
                yield step(x)

    assert replays(place, program) == 6


def test_results_that_share_memory_still_do(place):
    def program(run):
        step = run.compile(lambda x: (y := F.relu(x).array, y[2:4], y.T))
        for _, x in run.batches(4):
            y, rows, transposed = step(x)
            array_ops.add(rows, 1.0, out=rows)
            yield from (y, transposed)

    assert replays(place, program) == 3


def test_an_array_that_a_cache_has_dropped_is_not_read(place):
    def program(run):
        table = functools.lru_cache(1)(lambda key: run.array())
        step = run.compile(lambda x: F.add(x, table(0)))
        for i, x in run.batches():
            if i == 6:
                table(1)
                gc.collect()
            yield step(x)

    assert replays(place, program) >= 6
