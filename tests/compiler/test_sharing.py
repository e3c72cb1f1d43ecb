"""Lists, dicts and host arrays that a step is given, and also reaches in another way."""

import contextlib
import types

import numpy
import pytest

import dynchain.functions as F
from dynchain.compiler import CompileWarning
from dynchain.compiler.guards import slots
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.trace import Trace, Watch
from dynchain.compiler.sharing import watching_shared
from tests.compiler.running import replays


@pytest.mark.parametrize("way", ["always", "late", "renewed"])
def test_a_dict_that_is_given_shows_what_is_stored_in_it_by_another_name(place, way):
    def program(run):
        def step(x, state):
            held.state["h"] = F.relu(x).array
            return F.add(x, state["h"])

        held, step = types.SimpleNamespace(state={"h": run.array()}), run.compile(step)
        for i, x in run.batches():
            held.state = {"h": run.array()} if way == "renewed" else held.state
            yield step(x, {"h": run.array()} if way == "late" and i != 8 else held.state)

    with pytest.warns(CompileWarning, match="also reaches in another way"):
        assert replays(place, program) == (10 if way == "late" else 0)


@pytest.mark.parametrize("changed, read", [("a", "b"), ("a", "scales"), ("scales", "a")])
@pytest.mark.parametrize(("first_shared", "between"), [(0, "\n "), (12, "\n "), (0, "; "), (12, "; ")])
def test_a_list_that_is_changed_for_a_while_shows_that_by_any_name(place, changed, read, first_shared, between):
    def program(run):
        scope = {"scales": [1.0], "F": F}
        lines = f"{changed}.append(2.0)", f"y = F.relu(x) * {read}[-1]", f"{changed}.pop()", "return y"
        exec("def step(x, a, b):\n " + between.join(lines), scope)
        step = run.compile(scope["step"])
        for i, x in run.batches(first_shared + 5):
            a, b = [scope["scales"] if i >= first_shared else [1.0] for _ in "ab"]
            yield step(x, a, b if read == "b" else None)

    with pytest.warns(CompileWarning, match="also reaches in another way"):
        replays(place, program)


def test_a_dict_that_is_only_read_may_be_given_and_reached_too(place):
    def program(run):
        options = {"scale": 2.0, "mask": run.array()}
        step = run.compile(lambda x, a, b: F.relu(x) * a["scale"] * b["mask"] * options["scale"] + options["mask"])
        for i, x in run.batches():
            options["scale"] += i == 6
            yield step(x, options, options)

    assert replays(place, program) >= 10


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_host_array_that_is_changed_for_a_while_ends_the_recording(is_given, factor):
    """Where kernels run on the CPU no array counts as the host's, so this has the watch alone."""
    weights = numpy.ones(3)

    exec("def step():\n w[:] *= f" + ("; " if is_given else "\n ") + "w[:] /= f", scope := {"w": weights, "f": factor})

    known = {id(weights): slots.fact(slots.buffer_contents, weights, "weights")}
    reach, watch = types.SimpleNamespace(seen={}, slots=[], handed_on=known), Watch(Trace())
    holes, stand_ins = [weights[1:] if is_given else numpy.ones(3)], types.SimpleNamespace(containers=[])
    ending = pytest.raises(NotReplayable, match="changes weights") if factor > 1 else contextlib.nullcontext()
    with ending, watching_shared([], holes, stand_ins, reach, watch), watch.running():
        scope["step"]()
