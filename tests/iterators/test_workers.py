"""What a dataset finds in a worker: random generators, settings and open files."""

import functools
import os
import random
import subprocess
import sys
import time
from concurrent.futures import wait

import numpy
import pytest

import dynchain
from dynchain import serializers
from dynchain.datasets import TransformDataset
from dynchain.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator
from tests.iterators.test_iterators import PREFETCHING, ROOT, draw

OF_THE_MODULE = numpy.random.default_rng(0)


class Noisy:
    __slots__ = ("generator",)

    def __init__(self, generator):
        self.generator = generator

    def __call__(self, _):
        return self.generator.random()


def from_the_module(_):
    return OF_THE_MODULE.random()


def from_a_closure():
    uniform = numpy.random.default_rng(0).uniform
    return lambda _: uniform()


def from_pytorch():
    import torch

    return lambda _: torch.rand(()).item()


TRANSFORMS = {
    "PyTorch": from_pytorch,
    "global": lambda: lambda _: draw(_)[0],
    "Generator": lambda: Noisy(numpy.random.default_rng(0)),
    "RandomState": lambda: Noisy(numpy.random.RandomState(0)),
    "Random": lambda: functools.partial(Noisy.__call__, Noisy(random.Random(0))),
    "module": lambda: from_the_module,
    "closure": from_a_closure,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_no_pass_and_no_worker_repeats_a_draw(name):
    def passes(workers):
        numpy.random.seed(1)
        data = TransformDataset(range(4), TRANSFORMS[name]())
        made = [MultiprocessIterator(data, 4, False, False, workers) for _ in range(2)]
        return [x for iterator in made for x in next(iterator)], numpy.random.rand(700).tolist()

    values, later = passes(2)
    assert len(set(values)) == 8 and (values, later) == passes(1)
    assert later == numpy.random.RandomState(1).rand(700).tolist()


@pytest.mark.parametrize("kind", [SerialIterator, functools.partial(MultiprocessIterator, n_processes=1)])
@pytest.mark.parametrize("generator", [numpy.random.default_rng, numpy.random.RandomState, random.Random])
def test_a_datasets_own_generator_resumes(kind, generator):
    first, second = (kind(TransformDataset(range(3), Noisy(generator())), 2, shuffle=False) for _ in range(2))
    with first, second:
        next(first), next(second)
        serializers.NpzDeserializer(serializers.serialize(first)).load(second)
        assert [next(second) for _ in range(3)] == [next(first) for _ in range(3)]


def test_new_iterators_draw_the_same_after_a_resume(tmp_path):
    def run(stop):
        numpy.random.seed(0)
        seen, data = [], TransformDataset(range(1), draw)
        updater = dynchain.training.StandardUpdater(SerialIterator([0], 1, shuffle=False), {})
        updater.update_core = lambda: seen.extend(next(MultiprocessIterator(data, 1, False, False, 1)))
        trainer = dynchain.training.Trainer(updater, (stop, "iteration"), tmp_path / str(stop % 2))
        trainer.extend(dynchain.training.extensions.snapshot(autoload=True), trigger=(1, "iteration"))
        trainer.run()
        return seen

    whole = run(3)
    assert len(set(whole)) == 3 and (run(2) + run(4))[:3] == whole


@pytest.mark.parametrize("kind", [MultithreadIterator, functools.partial(MultiprocessIterator, maxtasksperchild=2)])
def test_a_transform_sees_the_callers_settings(kind):
    data = TransformDataset(range(2), lambda _: (dynchain.config.train, getattr(dynchain.config, "size", 0)))
    with kind(data, 1, shuffle=False) as iterator:
        assert next(iterator) == [(True, 0)]
        with dynchain.using_config("train", False), dynchain.using_config("size", 3):
            assert next(iterator) == next(iterator) == [(False, 3)]
        assert next(iterator) == [(True, 0)]
    evaluator = dynchain.training.extensions.Evaluator(
        kind(data, 1, False), dynchain.Link(), eval_func=lambda train, _: dynchain.report({"train": train.mean()})
    )
    assert evaluator() == {"train": 0}


def test_workers_do_not_share_the_position_in_a_file(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(9)))
    with open(tmp_path / "file", "rb", buffering=0) as file:
        file.seek(2)
        with MultiprocessIterator(TransformDataset([0], lambda _: file.read(1)), 1, False, n_processes=1) as iterator:
            assert (next(iterator), file.tell()) == ([b"\2"], 2)


def run_script(tmp_path, text, *arguments):
    (tmp_path / "script.py").write_text(text)
    command, environment = [sys.executable, tmp_path / "script.py", *arguments], os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, timeout=60).stdout.split()


FORKING = """
import os, signal, sys, dynchain
for name in sys.argv[1:]:
    iterator = getattr(dynchain.iterators, name)(range(9), 1, True, False, 1)
    next(iterator)
    if not os.fork():
        signal.alarm(20)
        print(*next(iterator), *next(iterator), flush=True)
        sys.exit()
    os.wait()
    print(*next(iterator), *next(iterator), *next(iterator), flush=True)
"""


def test_a_used_iterator_goes_on_in_a_forked_child_and_in_its_parent(tmp_path):
    assert run_script(tmp_path, FORKING, *(kind.__name__ for kind in PREFETCHING)) == b"1 2 1 2 3".split() * 2


LOCAL = """
import multiprocessing, sys, dynchain

def main(factor):
    data = dynchain.datasets.TransformDataset(range(3), lambda x: x * factor)
    print(*next(dynchain.iterators.MultiprocessIterator(data, 3, shuffle=False, n_processes=1)))

if len(sys.argv) == 1:
    main(2)
elif __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    main(2)
"""


@pytest.mark.parametrize("method", [(), ("spawn",)])
def test_a_local_function_reaches_the_workers(tmp_path, method):
    assert run_script(tmp_path, LOCAL, *method) == [b"0", b"2", b"4"]


@pytest.mark.parametrize("mode", ["w+b", "a+b"])
def test_workers_have_their_own_positions_in_a_file_that_is_open_for_writing_too(tmp_path, mode):
    def read(index):
        file.seek(index)
        time.sleep(0.001)
        return file.read(1)[0]

    with open(tmp_path / "cache", mode, buffering=0) as file:
        file.write(bytes(range(100)))
        with MultiprocessIterator(TransformDataset(range(100), read), 100, False, False, 2) as iterator:
            assert next(iterator) == list(range(100))


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_thread_resumes_the_draws_of_the_datasets_generator(stop):
    def make():
        return MultithreadIterator(TransformDataset(range(7), Noisy(numpy.random.default_rng(0))), 3)

    expected = numpy.random.default_rng(0).random((stop + 3, 3)).tolist()
    with make() as first, make() as resumed:
        batches = [next(first) for _ in range(stop)]
        wait([future for futures in first._pending.values() for future in futures])
        next(resumed)
        serializers.NpzDeserializer(serializers.serialize(first)).load(resumed)
        assert batches + [next(resumed) for _ in range(3)] == expected
