import json
import tracemalloc

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.inspection import Layer, Profiler, summary


@pytest.fixture(params=[-1, pytest.param(0, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def device(request):
    return dynchain.get_device(request.param)


class Net(dynchain.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.stem = dynchain.Sequential(L.Convolution2D(None, 4, 3), L.BatchNormalization(4), F.relu)
            self.lstm = L.LSTM(None, 5)
            self.auxiliary = L.Linear(2)

    def forward(self, x, steps=1):
        h = self.stem(x)
        dynchain.report({"h": h}, self)
        return {"ys": [self.lstm(h) for _ in range(steps)]}


def test_summary(device):
    model = Net().to_device(device)
    found = summary(model, device.send(numpy.ones((3, 2, 4, 4), numpy.float32)), steps=2)
    conv, norm, upward, lateral = 4 * 2 * 9 + 4, 8, 20 * 16 + 20, 20 * 5
    assert found.layers == [
        Layer("/", "Net", [(3, 5), (3, 5)], conv + norm + upward + lateral + 2, 1),
        Layer("/stem", "Sequential", [(3, 4, 2, 2)], conv + norm, 1),
        Layer("/stem/0", "Convolution2D", [(3, 4, 2, 2)], conv, 1),
        Layer("/stem/1", "BatchNormalization", [(3, 4, 2, 2)], norm, 1),
        Layer("/lstm", "LSTM", [(3, 5)], upward + lateral, 2),
        Layer("/lstm/upward", "Linear", [(3, 20)], upward, 2),
        Layer("/lstm/lateral", "Linear", [(3, 20)], lateral, 1),
        Layer("/auxiliary", "Linear", [], 2, 0),
    ]
    lines = str(found).splitlines()
    assert lines[4].split() == ["0", "Convolution2D", "(3,", "4,", "2,", "2)", "76", "1"]
    assert lines[-1] == "526 parameters, 2.1 KiB; not yet initialised: /auxiliary/W"
    assert model.lstm.h is None and not model.stem[1].avg_mean.any()


def test_summary_counts_shared_parameters_once_and_reports_nothing():
    model = L.Classifier(L.Linear(3, 3).repeat(2, "share"))
    reporter = dynchain.Reporter()
    with reporter:
        assert summary(model, numpy.ones((2, 3), numpy.float32), numpy.zeros(2, numpy.int32)).parameters == 12
    assert not reporter.observation and model.loss is None
    with pytest.raises(TypeError, match="Link"):
        summary(F.relu, numpy.ones(2))


def step(device):
    x = dynchain.Variable(device.send(numpy.ones((256, 1024), numpy.float32)))
    F.sum(F.relu(F.relu(x.T))).backward()
    return x


def test_profiler(device, tmp_path):
    with dynchain.using_config("use_cudnn", "never"), Profiler() as profiler:
        x = step(device)
    assert (x.grad == 1).all() and not tracemalloc.is_tracing()
    calls = [call for call in profiler.calls if call.depth == 0]
    names = ["transpose", "relu", "relu", "sum"]
    assert [call.operation for call in calls] == names + names[::-1]
    assert [call.phase for call in calls] == ["forward"] * 4 + ["backward"] * 4
    assert {call.route for call in calls} == {"numpy" if device.xp is numpy else "kernel"}
    assert (calls[1].declined is None) == (device.xp is numpy)
    assert calls[1].shapes == [(1024, 256)]
    assert calls[0].bytes < 2**18 and 2**20 <= calls[2].bytes < 2**21 and calls[5].bytes >= 2**20
    assert all(call.seconds >= 0 for call in calls)

    rows = [line.split() for line in profiler.table("calls", limit=2).splitlines()[2:-1]]
    assert [(row[0], row[1], row[3]) for row in rows] == [("relu", "forward", "2"), ("relu", "backward", "2")]
    assert len(str(profiler).splitlines()) == 2 + 6 + 1

    profiler.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == len(profiler.calls) > len(calls)
    assert events[1]["name"] == "relu" and events[1]["dur"] == calls[1].seconds * 1e6


@pytest.mark.gpu
@pytest.mark.cudnn
def test_profiler_shows_cudnn_and_marks_ranges():
    with (
        dynchain.testing.patch("cupy.cuda.nvtx.RangePush") as push,
        dynchain.testing.patch("cupy.cuda.nvtx.RangePop") as pop,
        Profiler(memory=False) as profiler,
    ):
        F.sum(F.relu(dynchain.Variable(dynchain.cuda.to_gpu(numpy.ones((2, 3), numpy.float32))))).backward()
    assert [call.route for call in profiler.calls if call.operation == "relu"] == ["cudnn", "cudnn"]
    assert {"relu.forward", "relu.backward"} <= {call.args[0] for call in push.call_args_list}
    assert push.call_count == pop.call_count


def test_profiler_survives_an_error_and_can_be_entered_again():
    profiler, x = Profiler(memory=False), numpy.ones(3)
    with profiler:
        with pytest.raises(dynchain.utils.type_check.InvalidType):
            F.exp(x.astype(int))
        F.sin(x)
    F.tan(x)
    with profiler:
        F.cos(x)
    assert [(call.operation, call.depth, call.bytes) for call in profiler.calls] == [("sin", 0, 0), ("cos", 0, 0)]
    with pytest.raises(ValueError, match="sort_by"):
        profiler.table("name")
