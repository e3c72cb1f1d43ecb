"""Every record on every route, in every dtype and memory layout, against float64 on the CPU."""

import pytest

import dynchain
from dynchain.backends.cuda.codegen import elementwise
from dynchain.compiler.versions import as_in_a_graph
from dynchain.testing import record_routes
from dynchain.utils._dtypes import is_floating
from tests.operations.harness import Run, assert_close, channels_last, contiguous, misaligned, parameters, with_gaps
from tests.places import KERNEL_PLACES, NUMPY, PLACES


def check(record, case, dtype, place, layout=contiguous):
    exact = Run(record, case, dtype, compute_in=record.dtypes[0])
    run = Run(record, case, dtype, place, layout)
    with place.active():
        with record_routes() as routes:
            values = run.values()
        gradients = run.gradients() if record.differentiable else []
        run.assert_inputs_untouched()
    label = f"{dtype}, {layout.__name__}:"
    assert_close(values, exact.reference(), run.tolerance, f"{label} output")
    for value, wide in zip(values, exact.values()):
        follows_input = is_floating(wide.dtype) and wide.dtype == exact.dtype
        assert value.dtype in ((run.dtype,) if follows_input and run.primals else (run.dtype, wide.dtype)), label
    if record.differentiable:
        assert_close(gradients, exact.gradients(), run.tolerance, f"{label} gradient")
    taken = {entry.route for entry in routes}
    if place.name != "cudnn":
        assert taken <= {place.route}
    elif case.cudnn and layout is contiguous and dtype != "bfloat16":
        assert "cudnn" in taken, routes


def is_thorough(record, case, place):
    """Building for the host is slow, so there only a record's first case gets every dtype."""
    return place.name != "host_kernels" or case is record.cases[0]


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("record", "case"), parameters())
def test_dtypes(record, case, at):
    for dtype in record.dtypes:
        if dtype == "float32" or (
            is_thorough(record, case, at) and (at.on_gpu or at.route == "numpy" or dtype == "float16")
        ):
            check(record, case, dtype, at)


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("record", "case"), parameters())
def test_layouts(record, case, at):
    dtype = "float32" if "float32" in record.dtypes else record.dtypes[0]
    for layout in (with_gaps, misaligned, channels_last) if is_thorough(record, case, at) else (channels_last,):
        check(record, case, dtype, at, layout)
    if at.on_gpu and "float16" in record.dtypes:
        check(record, case, "float16", at, channels_last)


@pytest.mark.parametrize("at", KERNEL_PLACES[1:2])
@pytest.mark.parametrize(("record", "case"), [each for each in parameters() if each.id.endswith("-0")])
def test_the_kernels_of_a_compiled_steps_first_call(record, case, at, monkeypatch):
    monkeypatch.setattr(elementwise, "_is_needed_once", lambda kernel, grid: True)
    with as_in_a_graph(tunes=True):
        for dtype in {"float32", "bfloat16"}.intersection(record.dtypes):
            check(record, case, dtype, at, with_gaps)


@pytest.mark.parametrize("at", KERNEL_PLACES[1:])
@pytest.mark.parametrize(("record", "case"), parameters(differentiable=True))
def test_second_order_and_forward_mode(record, case, at):
    exact, run = Run(record, case), Run(record, case, place=at)
    with at.active():
        second, tangents = run.second_gradients(), run.tangents()
    assert_close(second, exact.second_gradients(), 10 * run.tolerance, "second gradient")
    assert_close(tangents, exact.tangents(), 10 * run.tolerance, "tangent")


@pytest.mark.parametrize("at", KERNEL_PLACES[1:])
@pytest.mark.parametrize(("record", "case"), parameters(differentiable=True))
def test_deterministic_mode(record, case, at):
    dtype = "float32" if "float32" in record.dtypes else record.dtypes[0]
    run = Run(record, case, dtype, at)
    with dynchain.using_config("cudnn_deterministic", True):
        check(record, case, dtype, at)
        with at.active():
            first, second = ([x.tobytes() for x in run.values() + run.gradients()] for _ in range(2))
    assert first == second


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("record", "case"), parameters("bad"))
def test_bad_input(record, case, at):
    errors = set()
    for place in {NUMPY, at}:
        with place.active(), pytest.raises(case.error, match=case.match) as raised:
            Run(record, case, "float32", place).values()
        errors.add((raised.type, str(raised.value)))
    assert len(errors) == 1
