"""Host arrays and containers that a step hands on, while another thread is at work."""

import re
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.compiler import CompileWarning, recording
from tests.compiler.running import replays
from tests.compiler.test_interruptions import SHARED, ones


@pytest.fixture
def thread(unheld):
    """A pool, one of whose threads is in the middle of the user's code."""
    has_begun, is_over = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(lambda: (has_begun.set(), is_over.wait()))
        has_begun.wait()
        yield pool
        is_over.set()


def test_a_timer_costs_one_more_eager_call_and_an_idle_worker_none(place):
    def eager_calls():
        step = dynchain.compile(lambda x: x * float(numpy.mean(pool)))
        for _ in range(4):
            step(ones(place))
        return step.calls["eager"]

    pool, timer = [1.0], threading.Timer(60, print)
    with ThreadPoolExecutor(1) as workers:
        workers.submit(int).result()
        assert eager_calls() == 1
    timer.start()
    try:
        assert eager_calls() == 2
    finally:
        timer.cancel()
        timer.join()


HANDED_ON = [
    ("float(numpy.mean(pool))", "pool.append(2.5)"),
    ("float(numpy.array(pool)[0])", "pool[0] += 2"),
    ("float(numpy.median(long))", "long.extend([3.0] * 200)"),
    ("total(queue)", "queue.appendleft(5.0)"),
    ("total(members)", "members.add(2.0)"),
    ("total(dict(table).values())", "table['c'] = 4.0"),
    ("float(counts[0])", "counts[0] += 1"),
    ("float(numpy.frombuffer(counts).sum())", "counts[1] += 1"),
]
HELPERS = """
import array, numpy
counts, long = array.array("d", [1, 1, 1]), [1.0] * 100  # Without a GPU, NumPy's arrays would pass for a GPU's.
def total(x): return sum(x)
"""


@pytest.mark.parametrize(("read", "change"), HANDED_ON)
@pytest.mark.parametrize("anneals", [False, True])
def test_what_another_thread_does_to_what_is_handed_on_stays(place, meanwhile, thread, read, change, anneals):
    scope, expected, pending = {}, {}, [change]
    exec(f"{SHARED}\n{HELPERS}\ndef step(x): return x * ({read}) * (rate if rate > 0 else 0)", scope)
    exec(f"{SHARED}\n{HELPERS}\n{change}", expected)
    meanwhile(lambda: pending and thread.submit(exec, pending.pop(), scope).result())
    step, results = dynchain.compile(scope["step"]), []
    for _ in range(8):
        scope["rate"] *= 1 + anneals
        results.append(place.fetch(step(ones(place)))[0] / scope["rate"])
    assert results[2:] == [eval(read, expected)] * 6 != results[:6] and step.calls["replayed"] >= 3


@pytest.mark.parametrize(("read", "change"), HANDED_ON)
def test_a_thread_that_never_stops_writing_loses_nothing(place, meanwhile, thread, read, change):
    scope, expected = {}, {}
    exec(f"{SHARED}\n{HELPERS}\ndef step(x): return x * ({read})", scope)
    exec(f"{SHARED}\n{HELPERS}", expected)

    def write():
        for each in (scope, expected):
            thread.submit(exec, change, each).result()

    meanwhile(write)
    step = dynchain.compile(scope["step"])
    for _ in range(12):
        write()
        assert place.fetch(step(ones(place)))[0] == numpy.float32(eval(read, expected))
    names = "pool", "long", "queue", "members", "table", "counts"
    assert [repr(scope[name]) for name in names] == [repr(expected[name]) for name in names]


@pytest.mark.parametrize("start", range(5))
@pytest.mark.parametrize(
    "change",
    [
        *("counts[0] += t > 5", "counts[0] += t // 6", "long[0] = long[0] + max(t - 5, 0)", "pool[0] += t > 5"),
        *("counts[0] += holder.t > 5", "counts[0] += len(holder.items) > 6", "counts[0] += x.size > 4"),
    ],
)
def test_a_change_that_sets_in_late_is_made_once(place, thread, change, start):
    def final_state(wrap):
        exec(f"{SHARED}\n{HELPERS}\ndef step(x, t):\n    {change}\n    return x * 2", scope := {})
        step, holder = wrap(scope["step"]), scope["holder"]
        for t in range(1 + start, 9):
            holder.t, holder.items[:] = t, [1.0] * (t + 1)
            x = dynchain.Variable(place.send(numpy.ones(4 + (t > 5 and "x.size" in change), "f")), requires_grad=False)
            step(x, t if re.search(r"[ (]t ", change) else 0)
        return scope["pool"], scope["long"], scope["counts"].tolist()

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert final_state(dynchain.compile) == final_state(lambda step: step)


def test_a_recording_that_is_broken_off_takes_back_its_own_change(place, thread):
    names = ["outer"]

    def step(x, number):
        names.append("inner")
        y = x * len(str(number))  # This needs the number itself, and so ends a recording that takes it for data.
        names.pop()
        return y

    compiled = dynchain.compile(step)
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        for i in range(6):
            compiled(ones(place), 1.5 + i)
            assert names == ["outer"]


@pytest.mark.parametrize(
    ("change", "values"),
    [
        ("pool.extend(holder.value)", [(), (5.0,)]),
        ("counts[0] += holder.value is not None", [None, (1,)]),
        ("counts[0] += holder.value(0, 1)", [min, max]),
        ("counts[0] += holder.value + 2", [-2, -1]),
        ("table['a'] = max(table.pop('a', 0), len(f'{holder.value:.1f}') - 3)", [1.5, 2.5]),
    ],
)
@pytest.mark.parametrize("turn", range(1, 5))
def test_a_change_that_any_value_brings_about_is_made_once(place, thread, change, values, turn):
    def final_state(wrap):
        exec(f"{SHARED}\n{HELPERS}\ndef step(x):\n    {change}\n    return x * 2", scope := {})
        step = wrap(scope["step"])
        for i in range(8):
            scope["holder"].value = values[i in (turn, turn + 3)]
            step(ones(place))
        return scope["pool"], scope["table"], scope["counts"].tolist()

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert final_state(dynchain.compile) == final_state(lambda step: step)


@pytest.mark.parametrize("remainder", range(3))
def test_a_change_that_follows_the_count_of_updates_is_made_once(place, thread, remainder):
    model, made = dynchain.links.Linear(4, 2).to_device(place.device), [0]
    optimizer = dynchain.optimizers.SGD().setup(model)

    @dynchain.compile
    def step(x):
        optimizer.update(lambda: F.sum(model(x[None])))
        made[0] += optimizer.t % 3 == remainder

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        for _ in range(12):
            step(ones(place))
    assert made == [4]


def test_a_state_in_new_lists_is_replayed(place, thread):
    def program(run):
        memory = types.SimpleNamespace(state=[run.array(), run.array()])

        @run.compile
        def step(x):
            memory.state = [F.tanh(x + each).array for each in memory.state[::-1]]
            return F.concat(memory.state)

        return (step(dynchain.Variable(x, requires_grad=False)) for _, x in run.batches(12))

    assert replays(place, program) >= 9


def test_no_stand_in_is_left_behind(place, thread):
    def exchange(container, value):
        old, container[0] = container[0], value
        return old

    latest = [(x := ones(place)).array]
    step = dynchain.compile(lambda x: x * exchange(latest, x.array))
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert all(place.fetch(step(x))[0] == 1 and latest[0] is x.array for _ in range(6))


def test_nothing_is_put_back_if_the_step_has_not_begun(place, thread, monkeypatch):
    def failing(*arguments):
        thread.submit(pool.append, 1.0).result()
        written.append(1.0)
        raise MemoryError

    pool, written = [1.0], [1.0]
    monkeypatch.setattr(recording._Pass, "_holes", failing)
    step = dynchain.compile(lambda x: x * float(numpy.mean(pool)))
    for _ in range(3):
        step(ones(place))
    assert pool == written != [1.0]


STATE = """
import types, dynchain
m = types.SimpleNamespace(number=0, pair=None, choose=min, items=[1])
link = dynchain.links.Linear(4, 2).to_device(device)
optimizer, t = dynchain.optimizers.SGD().setup(link), 0
link.cleargrads()
"""
CAUSES = "m.number > 2", "m.pair is None", "m.choose(0, 1)", "len(m.items) > 1", "total(m.items) > 2", "t > 3", "t // 4"
CAUSES += "optimizer.t % 3 == 0", "optimizer.lr > 0.02", "link.W.grad is None"
EFFECTS = "counts[0] += ({}) > 0", "if {}: pool.append(2.0)", "long.extend([3.0] * int({}))", "members.add(int({}))"
EFFECTS += "pool.append(1.0); text = str({}); pool.pop()", "y = x * float(numpy.mean(pool)) * ({})"
BETWEEN = "m.number = r", "m.pair = (r,) if r > 2 else None", "m.choose = [min, max][r > 3]", "m.items[:] = [1] * r"
BETWEEN += "m.items = [1] * r", "link.cleargrads()", "optimizer.lr = 0.01 * r", "pool.append(1.0)", "t = r", "", "", ""


@given(
    lines=st.lists(st.builds(str.format, st.sampled_from(EFFECTS), st.sampled_from(CAUSES)), min_size=1, max_size=2),
    between=st.lists(st.tuples(st.sampled_from(BETWEEN), st.integers(0, 5)), min_size=10, max_size=10),
)
def test_random_programs_change_the_host_as_eager_ones_do(place, thread, lines, between):
    def states(wrap):
        body = "\n    ".join(["dynchain.functions.sum(link(x[None])).backward()", "optimizer.update()", *lines])
        exec(f"{SHARED}{HELPERS}{STATE}def step(x, t):\n    {body}", scope := {"device": place.device})
        step = wrap(scope["step"])
        for change, scope["r"] in between:
            exec(change, scope)
            step(ones(place), scope["t"])
            yield repr([scope[name] for name in ("counts", "pool", "long", "members")])

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        assert list(states(dynchain.compile)) == list(states(lambda step: step))
