import threading

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynchain
from dynchain import DictSummary, Reporter, Summary, Variable, serializers


def test_names_and_scopes():
    reporter, observer, outer, inner = Reporter(), object(), {}, {}
    reporter.add_observers("main", [("/child", observer)])
    dynchain.report({"lost": 0})
    with reporter.scope(outer):
        dynchain.report({"a": 1}, observer)
        with pytest.raises(KeyError, match="not registered"), dynchain.report_scope(inner):
            dynchain.report({"b": 2})
            dynchain.report({"c": 3}, object())
        dynchain.report({"d": 4})
    assert (outer, inner) == ({"main/child/a": 1, "d": 4}, {"b": 2})
    with pytest.raises(IndexError):
        dynchain.get_current_reporter()


def test_other_threads_do_not_report_here():
    with Reporter() as reporter:
        thread = threading.Thread(target=dynchain.report, args=({"a": 1},))
        thread.start()
        thread.join()
    assert reporter.observation == {}


@pytest.mark.parametrize("keep", [False, True])
def test_graph_is_kept_only_on_request(keep):
    y = Variable(numpy.array(1.0)) * 2
    with Reporter() as reporter, dynchain.using_config("keep_graph_on_report", keep):
        dynchain.report({"y": y, "weighted": (y, 2)})
    seen = reporter.observation
    assert [value.creator is not None for value in (seen["y"], seen["weighted"][0], y)] == [keep, keep, True]


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.floats(0.1, 9)), min_size=1))
def test_weighted_statistics_survive_saving(pairs):
    summary, loaded = DictSummary(), DictSummary()
    for pair in pairs:
        summary.add({"x": pair, "vector": numpy.ones(2), "text": "passed over", "nothing": None})
    serializers.NpzDeserializer(serializers.serialize(summary)).load(loaded)
    values, weights = numpy.transpose(pairs)
    mean = numpy.average(values, weights=weights)
    std = numpy.average((values - mean) ** 2, weights=weights) ** 0.5
    assert loaded.make_statistics() == pytest.approx({"x": mean, "x.std": std}, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
@pytest.mark.parametrize("device", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_sums_are_wide_and_take_the_value_of_the_moment(device, dtype):
    send, summary = dynchain.get_device(device).send, Summary()
    value = send(numpy.array(16384, dynchain.get_dtype(dtype)))
    for _ in range(299):
        summary.add(Variable(value, requires_grad=False))
    value[...] = 0
    summary.add(value, send(numpy.array(0.5)))
    summary.add(0.0, 0.5)
    assert summary.compute_mean() == 16384 * 299 / 300
