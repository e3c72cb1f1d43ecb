"""Other threads that read and write what a step does, with no lock, while it is recorded."""

import contextlib
import copy
import functools
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.compiler import CompileWarning, bystanders, executable
from dynchain.compiler.cupy_work import CupyWork
from tests.compiler.test_interruptions import ones
from tests.places import KERNEL_PLACES


def give_way():
    time.sleep(0.02)


@contextlib.contextmanager
def running(work):
    """Gives a function that lets `work` run once on another thread, or fall due, and then one that waits for it."""
    requests, done, errors = queue.SimpleQueue(), threading.Semaphore(0), []

    def serve():
        while requests.get():  # Written in C, so the thread goes on in the middle of this line.
            try:
                work()
            except Exception as error:
                errors.append(error)
            done.release()

    def start():
        pending.append(requests.put(True))
        give_way()

    def finish():
        while pending:
            assert done.acquire(timeout=30) and pending.pop() is None

    thread, pending = threading.Thread(target=serve), []
    thread.start()
    try:
        yield start, finish
    finally:
        requests.put(False)
        thread.join()
    assert not errors


@pytest.mark.parametrize("has_a_graph", [False, True])
def test_a_monitor_reads_only_values_that_were_computed(place, meanwhile, monkeypatch, has_a_graph):
    def monitor():
        with place.device.create_context():
            seen.append(float(model.loss.array))

    def build(*arguments):
        start()
        finish()
        return original(*arguments)

    @dynchain.compile
    def step(x):
        model.loss = F.sum(model(x[None]) * 0 + 1) if has_a_graph else F.sum(x[:2])
        if has_a_graph:
            model.cleargrads()
            model.loss.backward()

    model, seen, original = dynchain.links.Linear(4, 2).to_device(place.device), [], executable.Executable.build
    with running(monitor) as (start, finish):
        meanwhile(start)
        monkeypatch.setattr(executable.Executable, "build", build)
        for _ in range(5):
            step(ones(place))
    assert len(seen) >= 2 and set(seen) == {2.0} and step.calls["replayed"] >= 3


def test_a_monitor_waits_for_all_passes_of_a_recording(place):
    def monitor():
        with place.device.create_context():
            seen.append(float(holder.total.array[0]))

    @dynchain.compile
    def step(x):
        holder.total = holder.total + x

    def supplying(*arguments):
        start()
        return original(*arguments)

    holder, seen, original = types.SimpleNamespace(total=ones(place)), [], CupyWork.recording
    with running(monitor) as (start, finish), mock.patch.object(CupyWork, "recording", supplying):
        for _ in range(3):
            step(ones(place))
            finish()
    assert len(seen) > 1 and set(seen) <= {2.0, 3.0} and step.calls["replayed"] == 2


def test_an_idle_worker_that_is_woken_waits():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        give_way()
        with bystanders.held():
            future = pool.submit(int)
            give_way()
            was_done = future.done()
    assert future.done() and not was_done


def test_the_signals_of_a_waiting_thread_wait_too():
    def hold():
        with bystanders.held():
            events.append("begun")
            give_way()
            os.kill(os.getpid(), signal.SIGUSR1)
            give_way()
            events.append("ended")

    events, thread = [], threading.Thread(target=hold)
    before = signal.signal(signal.SIGUSR1, lambda *_: events.append("handled"))
    try:
        thread.start()
        while len(events) < 3:
            pass
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)
    assert events == ["begun", "ended", "handled"]


FORKING = """
import os, sys, threading
from dynchain.compiler import bystanders
library = {"__name__": "numpy", "os": os, "sys": sys, "threading": threading, "bystanders": bystanders}
library |= {"begun": threading.Event(), "ready": threading.Event(), "status": []}
exec('''
def fork():
    ready.set(), begun.wait()
    if not (child := os.fork()):
        tools = [sys.monitoring.get_tool(i) for i in range(6)] if hasattr(sys, "monitoring") else []
        os._exit(bool(sys.gettrace() or threading.gettrace() or any(tools) or bystanders._turn.locked()))
    status.append(os.waitpid(child, 0)[1])
    ended.set()
ended = threading.Event()
''', library)
threading.Thread(target=library["fork"]).start()
library["ready"].wait()
with bystanders.held():
    library["begun"].set(), library["ended"].wait()
sys.exit(library["status"] != [0])
"""


def test_a_process_that_a_library_forks_meanwhile_is_free():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING], check=True, timeout=60)


def test_a_write_that_has_waited_is_no_error(place, meanwhile, monkeypatch):
    def build(*arguments):
        finish()
        return original(*arguments)

    settings, original = types.SimpleNamespace(choose=min), executable.Executable.build
    step = dynchain.compile(lambda x: x * settings.choose(2, 3), strict=True)
    with running(lambda: setattr(settings, "choose", max)) as (start, finish):
        meanwhile(start)
        monkeypatch.setattr(executable.Executable, "build", build)
        assert [place.fetch(step(ones(place)))[0] for _ in range(6)] == [2, 3, 3, 3, 3, 3] and step.calls["replayed"]


def test_a_write_outlasts_a_recording_that_is_broken_off(place, monkeypatch):
    def supplying(*arguments):
        start()
        return original(*arguments)

    pool, expected, original = [1.0], [1.0], CupyWork.recording
    monkeypatch.setattr(CupyWork, "recording", supplying)
    step = dynchain.compile(lambda x, number: x * float(numpy.mean(pool)) * len(str(number)))  # No stand-in will do.
    with running(lambda: (pool.append(1.0), expected.append(1.0))) as (start, finish):
        for i in range(5):
            with warnings.catch_warnings(action="ignore", category=CompileWarning):
                step(ones(place), 1.5 + i)
            finish()
    assert pool == expected != [1.0]


def test_a_write_outlasts_the_recordings_of_states_that_take_turns(place, meanwhile):
    settings, pool, expected = types.SimpleNamespace(choose=min), [1.0], [1.0]
    step = dynchain.compile(lambda x: x * settings.choose(pool))
    with running(lambda: len(pool) > 1 or (pool.append(1.0), expected.append(1.0))) as (start, finish):
        meanwhile(start)
        for i in range(24):
            settings.choose = [min, max][i % 2]
            step(ones(place))
            finish()
    assert pool == expected == [1.0, 1.0]


def test_a_write_to_what_a_rule_reads_stays(place, meanwhile):
    class Rule(dynchain.optimizers.SGDRule):
        def scalars(self):
            return {"lr": float(numpy.mean(rates))}

    rates, expected, model = [0.5], [0.5], dynchain.links.Linear(4, 2).to_device(place.device)
    optimizer = dynchain.optimizers.SGD().setup(model)
    for param in model.params():
        param.update_rule = Rule(optimizer.hyperparam)
    step = dynchain.compile(lambda x: optimizer.update(lambda: F.sum(model(x[None]))))
    with running(lambda: (rates.append(0.5), expected.append(0.5))) as (start, finish):
        meanwhile(start)
        for _ in range(5):
            step(ones(place))
            finish()
    assert rates == expected != [0.5] and step.calls["replayed"] >= 3


@pytest.mark.parametrize("where", ["holder.array", "holder.arrays[0]"])
def test_an_array_that_a_thread_keeps_replacing_is_always_its_latest(place, meanwhile, where):
    def replace():
        latest.append(len(latest) + 1.0)
        with place.device.create_context():
            scope["new"] = dynchain.Variable(place.send(numpy.full(4, latest[-1], "f")), requires_grad=False)
        exec(f"{where} = new", scope)

    latest, scope = [], {"holder": types.SimpleNamespace(arrays=[None])}
    exec(f"def step(x): return x * {where}", scope)
    step = dynchain.compile(scope["step"])
    with running(replace) as (start, finish):
        meanwhile(lambda: eval(f"{where} is not new", scope) and start())  # Once it has a stand-in.
        for _ in range(12):
            replace()
            before, y = latest[-1], step(ones(place))
            finish()
            assert place.fetch(y)[0] in (before, latest[-1]) and place.fetch(eval(where, scope))[0] == latest[-1]
    assert len(latest) > 12 and step.calls["replayed"] >= 6


@pytest.mark.parametrize("line", ["made[0] = wake.get()", "made[:] = [wake.get()]", "made.append(wake.get())"])
def test_a_thread_stops_in_the_middle_of_a_line(line):
    scope = {"made": [0], "wake": queue.SimpleQueue()}
    (thread := threading.Thread(target=exec, args=(line, scope))).start()
    give_way()
    with bystanders.held():
        scope["wake"].put(1)
        give_way()
        meanwhile = list(scope["made"])
    thread.join()
    assert meanwhile == [0] and scope["made"][-1] == 1


def test_a_timer_waits_even_if_its_function_is_written_in_c():
    (timer := threading.Timer(600, (made := []).append, [1])).start()
    give_way()
    timer.finished.is_set = bool  # So that to be woken is not to be cancelled.
    with bystanders.held():
        timer.finished.set()
        give_way()
        meanwhile = list(made)
    timer.join()
    assert (meanwhile, made) == ([], [1])


@pytest.mark.parametrize(("name", "waits"), [("loader", True), ("dynchain build_0", False)])
def test_a_new_thread_waits_unless_it_builds_kernels(name, waits):
    thread = threading.Thread(target=(made := []).append, args=[1], name=name)
    with running(int), bystanders.held():
        thread.start()
        thread.join(0.02 if waits else 30)
        meanwhile = list(made)
    thread.join()
    assert (meanwhile, made) == ([] if waits else [1], [1])


def test_threads_go_on_if_the_recording_needs_one_of_them(monkeypatch):
    monkeypatch.setattr(bystanders, "_LOOK_SECONDS", 0.02)
    with running(lambda: made.append(1)) as (start, finish), bystanders.held():
        made = []
        start()
        finish()
    assert made == [1]


def test_threads_take_turns_at_holding_the_others():
    def hold():
        for _ in range(50):
            with bystanders.held():
                before = len(made)
                time.sleep(0.0002)
                moved.append(len(made) - before)
            made.append(1)

    made, moved = [], []
    threads = [threading.Thread(target=hold) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert moved == [0] * 150


def test_tracers_are_left_as_they_were():
    def tracer(frame, event, argument):
        called.append(frame.f_code.co_name)

    def note():
        found.append(sys.gettrace())

    called, found, own = [], [], (sys.gettrace(), threading.gettrace())
    with running(note) as plain, running(lambda: note() if found else sys.settrace(tracer)) as traced:
        for each in traced:
            each()
        with bystanders.held():
            plain[0]()
        for each in (plain[1], *traced):
            each()
    assert found == [own[1], tracer] and "note" in called and (sys.gettrace(), threading.gettrace()) == own


@pytest.mark.parametrize("place", KERNEL_PLACES[1:], indirect=True)  # The host runs one kernel at a time.
def test_two_threads_record_side_by_side(place):
    def train(scale):
        with place.device.create_context():
            step = dynchain.compile(lambda x: F.relu(x) * scale)
            results[scale] = [float(place.fetch(step(ones(place)))[0]) for _ in range(8)], step.calls["replayed"] > 3

    results = {}
    threads = [threading.Thread(target=train, args=[scale]) for scale in (2, 3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {2: ([2] * 8, True), 3: ([3] * 8, True)}


def holding_state(place, kind):
    """The step sets every state to ones. They come after more bytes than a pipe holds."""
    model = dynchain.Link() if kind == "link" else types.SimpleNamespace()
    model.ballast, model.states, model.h = bytes(1 << 20), [ones(place).array], ones(place)

    @dynchain.compile
    def step(x):
        model.h = dynchain.Variable(F.relu(x).array)
        model.states[0] = F.relu(x).array

    return model, step


@contextlib.contextmanager
def pipe():
    """A writer is inside a library until the other end is read."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(open(x, mode)) for x, mode in zip(os.pipe(), ("rb", "wb"))]


def pickles_in_a_function(model, file):
    pickle.dump(
        model,
        file,
    )


def pickles_by_a_local_name(model, file, save=pickle.dump):
    save(model, file=file)


def pickles_by_an_attribute(model, file):
    writer = types.SimpleNamespace(save=pickle.Pickler(file))
    writer.save.dump(model)


STARTS = {
    "local": lambda pool, *both: pool.submit(pickles_by_a_local_name, *both),
    "attribute": lambda pool, *both: pool.submit(pickles_by_an_attribute, *both),
    "function": lambda pool, *both: pool.submit(pickles_in_a_function, *both),
    "alias": lambda pool, *both: pool.submit(exec, "save(*both)", {"save": pickle.dump, "both": both}),
    "method": lambda pool, model, file: pool.submit(lambda: pickle.Pickler(file).dump(model)),
    "directly": lambda pool, *both: pool.submit(pickle.dump, *both),
    "partial": lambda pool, *both: pool.submit(functools.partial(pickle.dump, *both)),
}


@pytest.mark.parametrize(("start", "kind"), [*[(name, "link") for name in STARTS], ("function", "namespace")])
def test_a_pickle_that_is_under_way_gets_only_values_that_were_computed(place, meanwhile, monkeypatch, start, kind):
    def drain():
        """Only once, and from inside a recording if there is one."""
        if not received:
            received.append(source.read(1 << 20))
            give_way()

    monkeypatch.setattr(bystanders, "_PICKLING_SECONDS", 0.02)
    model, step = holding_state(place, kind)
    with ThreadPoolExecutor(1) as pool, pipe() as (source, sink):
        step(ones(place))
        received, done = [], STARTS[start](pool, model, sink)
        source.peek(1)
        meanwhile(drain)
        for _ in range(3):
            step(ones(place))
        drain()
        done.result(30)
        sink.close()
        saved = pickle.loads(received[0] + source.read())
    assert [place.fetch(x).tolist() for x in (saved.h, *saved.states)] == [place.fetch(ones(place)).tolist()] * 2
    for _ in range(3):
        step(ones(place))
    assert step.calls["replayed"]


def test_a_recording_waits_for_a_pickle_only_until_that_comes_to_a_variable():
    with ThreadPoolExecutor(1) as pool, pipe() as (source, sink):
        done = pool.submit(pickle.dump, [bytes(1 << 20), dynchain.Variable(numpy.ones(1)), bytes(1 << 20)], sink)
        source.peek(1)
        reader = threading.Timer(0.1, lambda: (began.append(True), source.read(1 << 20)))
        began, reader.name = [], "dynchain build"  # So it is not held.
        reader.start()
        with bystanders.held():
            has_waited = bool(began)
        reader.join()
        source.read(1 << 20)
        assert done.result(30) is None and has_waited


@pytest.mark.parametrize(
    "text",
    [
        "made = pickle.dumps(jobs.get())",
        "made = pickle.dumps(jobs.get(timeout=len(pickle.dumps(0)) * 60))",
        "def dump(): return jobs.get()\nmade = pickle.dumps(dump())",
        "dump = jobs\nmade = pickle.dumps(dump.get())",
    ],
    ids=["before", "after", "of its own", "of that name"],
)
def test_a_thread_that_waits_near_a_pickle_holds_nothing_up(text):
    scope = {"pickle": pickle, "jobs": queue.SimpleQueue()}
    (thread := threading.Thread(target=exec, args=(text, scope))).start()
    give_way()
    try:
        with bystanders.held():
            pass
    finally:
        scope["jobs"].put(1)
        thread.join()
    assert pickle.loads(scope["made"]) == 1


READERS = {
    "save_npz": lambda: functools.partial(dynchain.serializers.save_npz, io.BytesIO()),
    "deepcopy": lambda: copy.deepcopy,
    "pickle": lambda: pickle.dumps,
    "state_dict": lambda: dynchain.Link.state_dict,
    "to_cpu": lambda: dynchain.Link.to_cpu,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_call_that_saves_or_copies_a_link_waits_though_no_code_of_the_users_starts_it(reader):
    links, results = queue.SimpleQueue(), []
    (thread := threading.Thread(target=results.extend, args=[map(READERS[reader](), iter(links.get, None))])).start()
    give_way()
    link = dynchain.links.Linear(2, 2)
    with bystanders.held():
        links.put(link)
        give_way()
        meanwhile = len(results)
    links.put(None)
    thread.join()
    assert (meanwhile, len(results)) == (0, 1)
