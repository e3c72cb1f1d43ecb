"""What happens in the middle of a recording: the step's own handlers, signals, and other threads' work."""

import contextlib
import gc
import signal
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.compiler import CompileWarning
from tests.compiler.running import replays

HANDLED = []
"""Only handlers name it, so no guard reaches it, and nothing would undo a change."""


def with_a_bare_except(work):
    try:
        return work()
    except:  # noqa: E722
        HANDLED.append("skipped")


def with_nested_handlers(work):
    try:
        try:
            return work()
        except BaseException:
            HANDLED.append("inner")
            raise
    except BaseException:
        HANDLED.append("outer")
        raise


class SavingOnACrash:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        if kind is not None:
            HANDLED.append("saved")


def with_an_exit_method(work):
    with SavingOnACrash():
        return work()


@contextlib.contextmanager
def evaluating():
    with dynchain.using_config("train", False):
        try:
            yield
        except BaseException:
            HANDLED.append("failed")
            raise


def with_a_generator(work):
    with evaluating():
        return work()


@pytest.mark.parametrize("new", ["line", "function"])
@pytest.mark.parametrize("guarded", [with_a_bare_except, with_nested_handlers, with_an_exit_method, with_a_generator])
def test_no_handler_sees_the_end_of_a_recording(place, guarded, new):
    tracer = sys.gettrace()
    HANDLED.clear()

    def program(run):
        state = types.SimpleNamespace(h=None)

        def first(x):
            return x

        def later(x):
            return x + state.h

        def work(x):
            if new == "function":
                x = [later, first][state.h is None](x)
            elif state.h is not None:
                x = x + state.h
            state.h = F.tanh(x).array
            return state.h

        step = run.compile(lambda x: guarded(lambda: work(dynchain.Variable(x, requires_grad=False))))
        return (step(x) for _, x in run.batches(6))

    assert replays(place, program) >= 3
    assert not HANDLED and dynchain.config.train and sys.gettrace() is tracer


def test_a_clean_up_that_a_recording_skips_leaves_nothing_switched_on(place):
    class Reporting:
        def __enter__(self):
            self.contexts = [dynchain.report_scope({}), numpy.errstate(all="ignore")]
            for each in self.contexts:
                each.__enter__()

        def __exit__(self, kind, *error):
            if kind is not None:
                HANDLED.append("failed")
            for each in self.contexts:
                each.__exit__(kind, *error)

    def step(x):
        with Reporting():
            if settings.doubles:
                x = x * 2
            return F.tanh(x)

    settings, errors, compiled = types.SimpleNamespace(), numpy.geterr(), dynchain.compile(step)
    with (reporter := dynchain.Reporter()).scope(observation := {}):
        for i in range(5):
            settings.doubles = i > 0
            compiled(ones(place))
            gc.collect()
            assert numpy.geterr() == errors and reporter.observation is observation
            assert dynchain.get_current_reporter() is reporter
    with pytest.raises(IndexError):
        dynchain.get_current_reporter()
    assert compiled.calls["replayed"]


def test_a_step_that_retries_for_ever_lets_a_recording_end(place):
    def program(run):
        state = types.SimpleNamespace(h=None, failures=[ValueError])

        def work(x):
            if state.failures:
                raise state.failures.pop()
            if state.h is not None:
                x = F.identity(x) + state.h
            return F.tanh(x).array

        def retrying(x):
            while True:
                try:
                    return work(x)
                except BaseException:
                    continue

        step = run.compile(retrying)
        for _, x in run.batches(6):
            yield step(x)
            state.h = x

    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        replays(place, program)


def ones(place):
    return dynchain.Variable(place.send(numpy.ones(4, "f")), requires_grad=False)


def test_a_signal_is_handled_after_the_recording(place, meanwhile):
    weights = {"key": 1.0}
    step = dynchain.compile(lambda x: x * weights.setdefault("key"))

    def handler(number, frame):
        weights["key"] += 1

    meanwhile(lambda: weights["key"] == 1 and signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert [place.fetch(step(ones(place)))[0] for _ in range(4)] == [1, 1, 2, 2]
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_gets_out_of_a_recording(place, meanwhile, presses):
    step, survived = dynchain.compile(lambda x: x * 2), []
    meanwhile(lambda: [survived.append(signal.raise_signal(signal.SIGINT)) for _ in range(presses)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        step(ones(place))
        with pytest.raises(KeyboardInterrupt):
            step(ones(place))
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(survived) == 1


SHARED = """
import collections
pool, table, members, queue, rate = [1.0, 1.0], {"a": 1.0, "b": 1.0}, {1.0}, collections.deque([1.0]), 1.0
class Holder: pass
holder, index = Holder(), 0
holder.items = [1.0]
def make():
    value = 1.0
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return get, put
get, put = make()
"""


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("pool[-1]", "pool.append(2.0)"),
        ("pool[index + 1]", "pool[1] += 2"),
        ("sum(pool)", "pool.pop()"),
        ("sum(pool[1:])", "pool.extend([3.0, 4.0])"),
        ("sum([2 * x for x in pool])", "pool.append(2.0)"),
        ("table['a']", "table['a'] += 1"),
        ("sum(table.values())", "del table['b']"),
        ("1.0 + (2.0 in members)", "members.add(2.0)"),
        ("max(queue)", "queue.appendleft(5.0)"),
        ("holder.items[-1]", "holder.items.append(2.0)"),
        ("rate", "rate += 1"),
        ("get()", "put(3.0)"),
    ],
)
def test_what_another_thread_changes_meanwhile_stays_changed(place, meanwhile, unheld, read, change):
    scope, expected, pending = {}, {}, [change]
    exec(f"{SHARED}\ndef step(x): return x * ({read})", scope)
    exec(f"{SHARED}\n{change}", expected)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        meanwhile(lambda: pending and thread.submit(exec, pending.pop(), scope).result())
        step = dynchain.compile(scope["step"])
        results = [place.fetch(step(ones(place)))[0] for _ in range(5)]
    assert results[1:] == [eval(read, expected)] * 4 != results[:4] and step.calls["replayed"]


@pytest.mark.parametrize(
    "change",
    [
        *("pool.append(1.0)", "pool[0] += 1", "pool[1:] = pool", "pool.__iadd__([1.0])", "alias.append(1.0)"),
        *("add(1.0)", "[pool][0].append(1.0)", "max(pool, []).append(1.0)", "(pool or []).append(1.0)"),
        *("(table if rate < 0 else pool).append(1.0)", "sum([], pool).append(1.0)", "any(pool)", "grow(pool, pool[0])"),
        *("holder.items = holder.items + [attributes['items'][0]]", "global rate; rate += everything['index'] + 1"),
    ],
)
def test_what_the_step_changes_itself_is_still_put_back(place, change):
    def final_pool(wrap):
        scope = {}
        helpers = "alias, add = pool, pool.append\ndef grow(x, y=1.0): x.append(y)\nany = grow"
        helpers += "\nattributes, everything = vars(holder), globals()"
        exec(f"{SHARED}\n{helpers}\ndef step(x):\n    {change}\n    return x * pool[0]", scope)
        step = wrap(scope["step"])
        for _ in range(5):
            step(ones(place))
        return scope["pool"], scope["holder"].items, scope["rate"]

    with pytest.warns(CompileWarning):
        assert final_pool(dynchain.compile) == final_pool(lambda step: step)


def test_another_thread_computes_with_a_changing_number(place, meanwhile, unheld):
    settings, seen = types.SimpleNamespace(noise=1.0), []

    def augment():
        image = numpy.ones(2, "f")
        image *= settings.noise
        seen.append((type(settings.noise), image[0], numpy.sqrt(settings.noise) ** 2, numpy.array([settings.noise])))

    step = dynchain.compile(lambda x: x * settings.noise)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        meanwhile(lambda: thread.submit(augment).result())
        for noise in (1.0, 1.0, 0.25, 0.25):
            settings.noise = noise
            step(ones(place))
    kind, *values, array = seen[-1]
    assert kind is not float and values == [0.25, 0.25] and array.dtype == float and array[0] == 0.25
