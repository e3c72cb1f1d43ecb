import copy
import gc
import multiprocessing
import operator
import os
import pathlib
import pickle
import random
import signal
import subprocess
import sys
import threading

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynchain import serializers
from dynchain.datasets import TransformDataset
from dynchain.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator, ShuffleOrderSampler

ROOT = pathlib.Path(__file__).parents[2]
PREFETCHING = [MultithreadIterator, MultiprocessIterator]


def trace(make, steps=7):
    numpy.random.seed(0)
    rows = []
    with make() as it:
        for step in range(steps):
            if step == 4:
                it.reset()
            rows.append(
                (next(it, None), it.epoch_detail, it.is_new_epoch, it.previous_epoch_detail, numpy.random.rand())
            )
    return rows


@given(st.integers(1, 9), st.integers(1, 11), st.booleans(), st.booleans(), st.integers(1, 3))
def test_order_and_random_stream_are_those_of_the_serial_iterator(size, batch_size, repeat, shuffle, workers):
    arguments = (list(range(size)), batch_size, repeat, shuffle)
    expected = trace(lambda: SerialIterator(*arguments))
    assert trace(lambda: MultithreadIterator(*arguments, workers)) == expected
    assert trace(lambda: MultiprocessIterator(*arguments, workers, n_prefetch=4 - workers)) == expected


@pytest.mark.parametrize("kind", [SerialIterator, *PREFETCHING])
@pytest.mark.parametrize("generator", [numpy.random.RandomState, numpy.random.default_rng])
def test_loading_drops_what_was_prefetched_and_restores_the_sampler(kind, generator):
    first, second = (kind(range(9), 2, order_sampler=ShuffleOrderSampler(generator(seed))) for seed in (1, 2))
    with first, second:
        next(first), next(second)
        serializers.NpzDeserializer(serializers.serialize(first)).load(second)
        assert [next(second) for _ in range(12)] == [next(first) for _ in range(12)]


@pytest.mark.parametrize("kind", PREFETCHING)
def test_next_batch_is_loaded_unasked(kind):
    loaded = multiprocessing.Semaphore(0)
    with kind(TransformDataset([loaded] * 9, operator.methodcaller("release")), 2) as it:
        next(it)
        assert all(loaded.acquire(timeout=60) for _ in range(4))


def draw(index):
    return numpy.random.rand(), random.random()


def test_augmentation_depends_on_the_seed_alone():
    def draws(seed, **arguments):
        numpy.random.seed(seed)
        with MultiprocessIterator(TransformDataset(range(5), draw), 3, shuffle=False, **arguments) as it:
            values = [next(it) for _ in range(3)]
            it.reset()
            return numpy.ravel([*values, next(it)]).tolist()

    values = draws(0, n_processes=1)
    assert values == draws(0, n_processes=3, n_prefetch=2, maxtasksperchild=1)
    assert len({*values, *draws(1)}) == 2 * len(values)


def test_arrays_arrive_whole_and_writable():
    examples = [(numpy.arange(300_000.0)[::-1], numpy.ones((3, 5), "i1", "F"), numpy.empty(0), "text")] * 3
    with MultiprocessIterator(examples, 3, n_processes=2, shared_mem=1) as it:
        batch = next(it)
    numpy.testing.assert_equal(batch, examples)
    assert all(array.flags.writeable and array.flags.aligned for array in batch[2][:3])


def collect_garbage(example):
    gc.collect()
    return example


def test_a_worker_leaves_its_parents_garbage_alone():
    class OnlyTheParentCanFree:
        def __del__(self, parent=os.getpid()):  # noqa: B008
            if os.getpid() != parent:
                os._exit(1)

    gc.disable()
    try:
        garbage = OnlyTheParentCanFree()
        garbage.cycle = garbage
        del garbage
        with MultiprocessIterator(TransformDataset([7], collect_garbage), 1, n_processes=1) as it:
            assert next(it) == [7]
    finally:
        gc.enable()


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__("cannot travel")


def misbehave(what):
    if what == "exit":
        os._exit(3)
    if what == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "hang":
        threading.Event().wait()
    errors = {"raise": KeyError("bad"), "stop": StopIteration(), "odd": Unpicklable(1, 2)}
    if what in errors:
        raise errors[what]
    return threading.Lock() if what == "lock" else what


@pytest.mark.parametrize(
    ("kind", "what", "error", "message"),
    [
        *((kind, "raise", KeyError, "bad") for kind in PREFETCHING),
        *((kind, "stop", RuntimeError, "StopIteration") for kind in [SerialIterator, *PREFETCHING]),
        (MultiprocessIterator, "odd", RuntimeError, "(?s)cannot travel.*example 1"),
        (MultiprocessIterator, "lock", TypeError, "pickle"),
        (MultiprocessIterator, "exit", RuntimeError, "code 3"),
        (MultiprocessIterator, "kill", RuntimeError, "signal 9"),
    ],
)
def test_failure_is_an_error_and_the_next_batch_works(kind, what, error, message):
    with kind(TransformDataset([0, what, 2, 3], misbehave), 1, shuffle=False) as it:
        assert next(it) == [0]
        with pytest.raises(error, match=message):
            next(it)
        assert (next(it), next(it)) == ([2], [3])


@pytest.mark.filterwarnings("error:The dataset has given no batch")
def test_stalled_worker_warns_and_ends_with_its_iterator():
    before = set(multiprocessing.active_children())
    it = MultiprocessIterator(TransformDataset(["hang"], misbehave), 1, dataset_timeout=0.01)
    with pytest.raises(MultiprocessIterator.TimeoutWarning):
        next(it)
    del it
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


def test_copies_go_on_from_the_same_place():
    with MultiprocessIterator(range(9), 2, n_processes=1) as it:
        next(it)
        with copy.copy(it) as shallow, pickle.loads(pickle.dumps(it)) as deep:
            assert next(shallow) == next(deep) == next(it)


def test_bad_arguments():
    with pytest.raises(ValueError, match="batch_size"):
        SerialIterator([1], 0)
    with pytest.raises(ValueError, match="not both"):
        SerialIterator([1], 1, shuffle=True, order_sampler=ShuffleOrderSampler())
    with pytest.raises(ValueError, match="empty"):
        next(SerialIterator([], 1))
    with pytest.raises(ValueError, match="returned 1 indices"):
        next(SerialIterator([1, 2, 3], 2, order_sampler=lambda order, _: order[1:]))


SCRIPT = """
import multiprocessing, sys, time
if __name__ == "__main__":
    import dynchain.compat
    dynchain.compat.install()
    multiprocessing.set_start_method(sys.argv[1])
import chainer

def load(index):
    time.sleep(1000 * (index > 1))
    return chainer.__name__

if __name__ == "__main__":
    data = chainer.datasets.TransformDataset(range(9), load)
    iterator = chainer.iterators.MultiprocessIterator(data, 2, shuffle=False, n_processes=2)
    print(*next(iterator), flush=True)
    next(iterator)
"""


@pytest.mark.parametrize(("method", "ending"), [("fork", "ctrl-c"), ("fork", "kill"), ("spawn", "ctrl-c")])
def test_workers_see_the_alias_and_do_not_outlive_the_program(tmp_path, method, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", method],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as program:
        try:
            assert program.stdout.readline().split() == [b"dynchain"] * 2
        finally:
            program.kill() if ending == "kill" else os.killpg(program.pid, signal.SIGINT)
        # The pipes close only when the last worker has gone.
        _, errors = program.communicate(timeout=60)
    assert errors.count(b"Traceback") == (ending == "ctrl-c")
