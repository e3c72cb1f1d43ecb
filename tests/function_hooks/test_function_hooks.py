import io
import itertools
import types

import numpy as np
import pytest

import dynchain
from dynchain import function_hooks, testing
from dynchain.function_hooks import _profile


class Twice(dynchain.FunctionNode):
    def forward(self, inputs):
        return (inputs[0] + inputs[0],)

    def backward(self, indexes, gys):
        return Twice().apply(gys)


class Broken(dynchain.Function):
    def forward(self, inputs):
        raise KeyError


def step(device="@numpy"):
    array = dynchain.get_device(device).send(np.ones(256, "f"))
    (y,) = Twice().apply((dynchain.Variable(array),))
    y.grad = array
    y.backward()


def test_timer_counts_nested_calls_once_and_survives_an_error(monkeypatch):
    monkeypatch.setattr(_profile, "time", types.SimpleNamespace(perf_counter=itertools.count().__next__))
    with function_hooks.TimerHook() as hook:
        with pytest.raises(KeyError):
            Broken()(np.ones(1))
        step()
    assert hook.call_history == [("Twice", 1), ("Twice", 1), ("Twice", 3)]
    assert hook.total_time() == 4
    assert hook.summary() == {"Twice": {"elapsed_time": 5, "occurrence": 3}}


@pytest.mark.parametrize(
    ("unit", "cells"),
    [("auto", ["2.50ms", "0.03ms"]), ("auto_foreach", ["2.50ms", "30.00us"]), ("sec", ["0.00sec", "0.00sec"])],
)
def test_report(unit, cells):
    hook, file = function_hooks.TimerHook(), io.StringIO()
    hook.call_history += [("A", 2e-3), ("B", 3e-5), ("A", 5e-4)]
    hook.print_report(unit, file)
    assert file.getvalue().splitlines() == [
        "FunctionName  ElapsedTime  Occurrence",
        f"           A  {cells[0]:>11}           2",
        f"           B  {cells[1]:>11}           1",
    ]


def test_print_hook(capsys):
    with function_hooks.PrintHook():
        step()
    text = capsys.readouterr().out
    assert text.count("function\tTwice\ninput data\n") == 3
    assert "(removed)\noutput gradient\n" in text
    assert "grad: mean=1.0" in text


@pytest.mark.gpu
def test_timer_on_a_gpu():
    with function_hooks.TimerHook() as hook:
        step("@cupy:0")
    assert hook.summary()["Twice"]["occurrence"] == 3
    assert hook.total_time() > 0


@pytest.mark.gpu
def test_memory_profile():
    with function_hooks.CupyMemoryProfileHook() as hook:
        step("@cupy:0")
    assert [(used, depth) for _, used, _, depth in hook.call_history] == [(1024, 0), (1024, 1), (1024, 0)]
    assert hook.total_acquired_bytes() <= hook.total_used_bytes() == 2048


@pytest.mark.gpu
def test_nvtx_ranges():
    hook = function_hooks.CUDAProfileHook()
    with testing.patch("cupy.cuda.nvtx.RangePush") as push, testing.patch("cupy.cuda.nvtx.RangePop") as pop, hook:
        step("@cupy:0")
    assert [call.args[0] for call in push.call_args_list] == ["Twice.forward", "Twice.backward", "Twice.forward"]
    assert pop.call_count == 3
