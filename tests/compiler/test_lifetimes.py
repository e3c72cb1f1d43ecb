"""Objects die when they would eagerly, and recordings let go of what the program has replaced."""

import functools
import gc
import types
import weakref

import numpy
import pytest

import dynchain
import dynchain.links as L
from dynchain.compiler import CompileWarning
from tests.compiler.running import replays

LIFETIMES = {
    "set": lambda x: functools.partial(len, weakref.WeakSet([x])),
    "reference": lambda x: lambda reference=weakref.ref(x): reference() is not None,  # noqa: B008
    "finalizer": lambda x: lambda finalizer=weakref.finalize(x, int): finalizer.alive,  # noqa: B008
}


@pytest.mark.parametrize("way", LIFETIMES)
def test_an_object_that_is_held_weakly_dies_with_its_owner(place, way):
    def program(run):
        count = LIFETIMES[way]((owner := [type("Member", (), {})()])[0])
        step = run.compile(lambda x: dynchain.as_variable(x) * float(count()))
        for i, x in run.batches(6):
            del owner[: i // 4]
            yield step(x)

    with pytest.warns(CompileWarning, match="weak reference|finalize"):
        replays(place, program)


@pytest.mark.parametrize("by_method", [True, False])
def test_a_finalizer_runs_on_time(place, by_method):
    def program(run):
        gone, kind = [], type("Member", (), {"__del__": lambda self: gone.append(1)} if by_method else {})
        owner = [kind()]
        if not by_method:
            weakref.finalize(owner[0], gone.append, 1)
        step = run.compile(lambda x: dynchain.as_variable(x) * float(len(gone) + bool(owner[0])))
        for i, x in run.batches(6):
            owner[0] = owner[0] if i < 4 else None
            yield step(x)

    with pytest.warns(CompileWarning, match="finalizer"):
        replays(place, program)


@pytest.mark.parametrize("is_an_argument", [True, False])
def test_a_link_that_is_replaced_is_freed(place, is_an_argument):
    def program(run):
        now, weights = types.SimpleNamespace(), []
        step = run.compile(lambda x, model=None: (model or now.model)(x).array)
        for _ in range(3):
            now.model = L.Linear(8, 8).to_device(place.device)
            weights.append(weakref.ref(now.model.W.array))
            with dynchain.no_backprop_mode():
                for _, x in run.batches(16):
                    yield from (step(y, *[now.model] * is_an_argument) for y in (x, x[:4]))
        gc.collect()
        yield numpy.array([each() is None for each in weights])

    assert replays(place, program) >= 75


def test_links_that_take_turns_keep_their_recordings(place):
    def program(run):
        models, now = [run.trained()[0] for _ in range(3)], types.SimpleNamespace()
        step = run.compile(lambda x: now.model(x).array)
        with dynchain.no_backprop_mode():
            for i, x in run.batches(30):
                now.model = models[i // 2 % 3]
                yield step(x)

    assert replays(place, program) >= 24
