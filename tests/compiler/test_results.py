"""Large results are written where a call returns them, and still belong to that call alone."""

import itertools

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler import outputs, results
from dynchain.compiler.emit import Emitted
from tests.compiler.running import replays


@pytest.fixture
def own_graphs(monkeypatch, mocker):
    monkeypatch.setattr(results, "LARGE_BYTES", 64)
    return mocker.spy(Emitted, "with_buffers_at")


def recycle(monkeypatch, sets):
    """Results get the same few addresses in turn, as they do from a pool."""

    def allocator(blocks):
        made = [[runtime.empty(x.shape, x.dtype, None, x.strides) for x in blocks] for _ in range(sets)]
        return itertools.cycle(made).__next__

    monkeypatch.setattr(outputs, "_allocator", allocator)


def program(run):
    model, optimizer = run.trained()

    def step(x):
        h = F.tanh(model(x))
        model.cleargrads()
        F.sum(h * h).backward()
        optimizer.update()
        wide = F.concat([h, F.exp(h)]).array
        return h.array, F.sin(h).array.T, F.sum(h).array, F.cos(h).array[2:6], wide[:, 1:], wide, model.W.grad

    step = run.compile(step)
    for _, x in run.batches(14):
        yield from step(x)
        yield model.W.grad


@pytest.mark.parametrize(("sets", "graphs"), [(1, 1), (2, 2), (5, 4), (20, 0)])
def test_addresses_that_recur_get_a_graph_of_their_own(place, own_graphs, monkeypatch, sets, graphs):
    recycle(monkeypatch, sets)
    assert replays(place, program) >= 12
    assert own_graphs.call_count == graphs


def test_results_that_are_kept_stay_as_they_were(place, own_graphs):
    def keeping(run):
        step, kept = run.compile(lambda x: F.tanh(F.sin(x)).array), []
        for i, x in run.batches(24):
            kept += [step(x)][: i % 5 == 4]
            step(x + 1)
        return kept

    assert replays(place, keeping) > 40


def test_a_larger_arena_ends_the_graphs_that_used_the_old_one(place, own_graphs, monkeypatch):
    recycle(monkeypatch, 1)

    def growing(run):
        step = run.compile(lambda x: F.cos(F.matmul(F.sin(x), x, transb=True)).array)
        for rows in [8] * 5 + [512] * 3 + [8] * 3:
            yield step(place.send(run.rng.rand(rows, 8).astype(numpy.float32)))

    assert replays(place, growing) == 9
    assert own_graphs.call_count == 3


@pytest.mark.parametrize("has_a_number", [False, True])
def test_queued_launches_of_a_graph_with_the_intake_in_it_keep_their_arguments(place, has_a_number):
    """On a card, the long product keeps the launches waiting while the later ones are prepared."""
    step = dynchain.compile(lambda x, *weight: F.sum(dynchain.as_variable(x) * (weight[0] if weight else 2)).array)
    xs = [place.send(numpy.full(64, i % 3, "f")) for i in range(3)]
    numbers = [(i + 0.5,) * has_a_number for i in range(60)]
    results = [step(xs[i % 3], *numbers[i]) for i in range(20)]
    if place.on_gpu:
        large = place.device.xp.ones((8192, 8192), "f")
        large @ large
    results += [step(xs[i % 3], *numbers[i]) for i in range(20, 60)]
    assert any(each._joined for each in step._replays())
    expected = [64 * (i % 3) * (i + 0.5 if has_a_number else 2) for i in range(60)]
    assert [place.fetch(y).item() for y in results] == expected
