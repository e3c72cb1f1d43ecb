"""Lists, dicts and host arrays that a step is given, and also reaches in another way."""

import array
import contextlib
import types
from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler import CompileWarning, cupy_work, recording, user_code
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


class _OfShorts(type):
    def __instancecheck__(cls, value):
        return type(value) is numpy.ndarray and value.dtype == numpy.int16


@pytest.fixture
def send(place):
    """`xp.asarray`. Where kernels run on the CPU, arrays of int16 count as the host's."""
    if place.on_gpu:
        xp = place.device.xp
        yield lambda a, dtype: xp.asarray(a, dtype)  # A recording replaces that attribute.
        return
    with (
        mock.patch.dict(vars(runtime), host_types=(_OfShorts("Short", (), {}),)),
        mock.patch.object(cupy_work, "_uploaded", numpy.array),
        mock.patch.object(user_code, "_LIBRARIES", {*user_code._LIBRARIES, __name__}),
    ):
        yield cupy_work._wrapped(numpy.asarray, cupy_work._upload)


def with_host_arrays(send, text, given, calls):
    """`given(i, w)` gives `a` and `b`. The step also reaches `w`, and its memory as `raw`."""

    def program(run):
        raw = array.array("h", [1] * 8)
        scope = {"raw": raw, "w": numpy.frombuffer(raw, numpy.int16), "F": F, "send": send, "numpy": numpy}
        exec(f"def step(x, a, b):\n {text}\n return y", scope)
        step = run.compile(scope["step"])
        for i, x in run.batches(calls):
            yield step(x, *given(i, scope["w"]))

    return program


@pytest.mark.parametrize(
    "lines",
    [
        ("w[0] += 1", "y = F.relu(x) * send(a, 'f')", "w[0] -= 1"),
        ("w[0] += 1", "y = F.relu(x) * float(a[0])", "w[0] -= 1"),
        ("raw[0] += 1", "y = F.relu(x) * send(a, 'f')", "raw[0] -= 1"),
        ("a[0] += 1", "y = F.relu(x) * float(w[0])", "a[0] -= 1"),
        ("a[0] += 1", "y = F.relu(x) * float(b[0])", "a[0] -= 1"),
        ("a[0] += 1", "y = F.relu(x) * send(b, 'f')", "a[0] -= 1"),
    ],
    ids=["sent", "read", "through a buffer", "the argument changes", "two are read", "the other is sent"],
)
@pytest.mark.parametrize(("first_shared", "between"), [(0, "; "), (12, "; "), (12, "\n ")])
def test_a_host_array_that_is_changed_for_a_while_shows_that_by_any_name(place, send, lines, first_shared, between):
    def given(i, w):
        return (w[:], w[:]) if i >= first_shared else (w.copy(), w.copy())

    with pytest.warns(CompileWarning, match="also reaches in another way"):
        count = replays(place, with_host_arrays(send, between.join(lines), given, first_shared + 5))
    assert count >= first_shared - 2


@pytest.mark.parametrize("read", ["send(a, 'f')", "float(a[0])"])
def test_a_host_array_that_is_only_read_may_be_given_and_reached_too(place, send, recordings, read):
    def given(i, w):
        return w if i % 8 > 4 else w.copy(), w.copy()

    text = f"y = F.relu(x) * {read} * float(w[1]) * float(b[0])"
    assert replays(place, with_host_arrays(send, text, given, 16)) >= 14 and len(recordings) == 2


@pytest.mark.parametrize(
    "text",
    [
        "y = F.relu(x) * float(a.ravel('K')[1] + a.strides[0])",
        "y = F.relu(x) * send(a, 'f') * send(a, 'f').strides[0]",
        "y = F.relu(x) * float(a[0, 1]) * send(a, 'f').strides[0]",
        "y = F.relu(x) * (1 + numpy.shares_memory(a, b))",
    ],
    ids=["read", "sent", "both", "shared"],
)
def test_the_layout_of_a_host_array_shows(place, send, text):
    def given(i, w):
        cells = numpy.arange(128, dtype="h").reshape(8, 16)
        a = [cells[:, :8].copy(), cells[:, :8].copy("F"), cells[:, :8]][i // 4]
        return a, a if i % 2 else a.copy()

    is_only_sent = "a[" not in text and "a." not in text and "shares" not in text
    with contextlib.nullcontext() if is_only_sent else pytest.warns(CompileWarning, match="with gaps|shares_memory"):
        replays(place, with_host_arrays(send, text, given, 12))


def test_a_view_of_any_format_is_put_back_after_a_recording(place):
    def program(run):
        counts, seen = memoryview(array.array("d", [0])), [0]

        def step(x):
            counts[0] += 1
            seen[0] += 1
            return F.relu(x) * seen[0]

        step = run.compile(step)
        for _, x in run.batches():
            yield from (step(x), numpy.array(counts))

    with pytest.warns(CompileWarning, match="on the host"):
        replays(place, program)


def test_a_recording_that_cannot_be_put_back_is_an_error(place):
    step = dynchain.compile(lambda x: F.relu(x).array)
    with mock.patch.object(recording, "undo", side_effect=ValueError), pytest.raises(RuntimeError, match="put back"):
        for _ in range(3):
            step(place.send(numpy.ones(3, "f")))
