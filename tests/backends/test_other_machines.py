"""Libraries that fail, older cards, and other threads. The card that is there stands in for the others."""

import functools
import gc
import threading

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain import testing
from dynchain.backends.cuda.runtime import blas, cupy_calls
from dynchain.backends.cudnn import _attention, _library

pytestmark = pytest.mark.gpu


def lstm(x, *parameters):
    return F.concat(F.n_step_lstm(1, 0.0, None, None, [parameters[:8]], [parameters[8:]], list(x))[2], 0)


LAYERS = {
    "linear": (F.linear, [(5, 24), (16, 24), 16]),
    "convolution_2d": (F.convolution_2d, [(3, 8, 7, 6), (16, 8, 3, 3), 16]),
    "deconvolution_2d": (F.deconvolution_2d, [(3, 8, 7, 6), (8, 16, 3, 3), 16]),
    "batch_normalization": (F.batch_normalization, [(9, 8, 5, 6), 8, 8]),
    "softmax": (F.softmax, [(5, 24)]),
    "attention": (functools.partial(F.scaled_dot_product_attention, causal=True), [(2, 2, 128, 16)] * 3),
    "n_step_lstm": (lstm, [(4, 3, 16), *[(16, 16)] * 8, *[16] * 8]),
}


def results_of(name, device, dtype, half):
    (function, shapes), random = LAYERS[name], numpy.random.RandomState(0)
    inputs = [dynchain.Variable(device.send(random.uniform(-0.5, 0.5, shape).astype(dtype))) for shape in shapes]
    with dynchain.autocast(half):
        y = function(*inputs)
    F.sum(F.cast(y, dtype) * device.send(random.uniform(-1, 1, y.shape).astype(dtype))).backward()
    return [dynchain.cuda.to_cpu(array) for array in (y.array, *[x.grad for x in inputs])]


def check(name, half=None, dtype="float32"):
    """Compares with the CPU. Returns the routes, and the result's dtype."""
    with testing.record_routes() as routes:
        results = results_of(name, dynchain.get_device("cuda"), dynchain.get_dtype(dtype), half)
    tolerance = 1e-4 if results[0].itemsize == 4 else 4e-2
    for actual, expected in zip(results, results_of(name, dynchain.get_device("cpu"), float, None), strict=True):
        assert abs(actual.astype(float) - expected).max() <= tolerance * abs(expected).max()
    return routes, results[0].dtype


@pytest.fixture
def afresh():
    """Forgets the plans and the reasons, before and after."""

    def forget():
        gc.unfreeze()  # Frozen objects are not listed.
        for cache in [each for each in gc.get_objects() if type(each) is type(blas._plan)]:
            name = f"{cache.__module__}.{getattr(cache, '__name__', '')}".lower()
            if name.startswith("dynchain.backends.") and name.endswith(("plan", "declines", "_graph")):
                cache.cache_clear()

    forget()
    yield
    forget()


def reasons(routes):
    return " ".join(entry.declined.get("cudnn", "") for entry in routes)


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("convolution_2d", "BackendFinalize SetConvolutionNdDescriptor"),
        ("deconvolution_2d", "BackendFinalize SetConvolutionNdDescriptor"),
        ("batch_normalization", "GetBatchNormalizationBackwardExWorkspaceSize"),
        ("n_step_lstm", "GetRNNTempSpaceSizes"),
    ],
)
def test_what_cudnn_cannot_plan_runs_on_kernels(afresh, mocker, name, calls):
    for call in calls.split():
        mocker.patch.object(_library.calls, call, side_effect=_library.CuDNNError(4000, "out of order"))
    routes, _ = check(name)
    assert routes[0].route == "kernel" and "out of order" in reasons(routes)


@pytest.mark.cudnn
@pytest.mark.parametrize("step", ["frontend", "frontend_handle", "_plan"])
def test_attention_survives_its_frontend(afresh, mocker, step):
    mocker.patch.object(_attention, step, side_effect=TypeError("out of order"))
    assert "out of order" in reasons(check("attention", "float16")[0])


@pytest.mark.cudnn
def test_a_cudnn_that_does_not_start(afresh, mocker):
    mocker.patch("dynchain.backends.cudnn._handle.get_handle", side_effect=_library.CuDNNError(1001, "out of order"))
    assert "out of order" in reasons(check("softmax")[0])


def test_a_cublaslt_that_does_not_plan(afresh, mocker):
    mocker.patch.object(blas._library(), "matmul_desc_create", side_effect=blas._library().cuBLASLtError(15))
    check("linear", "float16")


@pytest.fixture(params=[70, 75])
def old_card(request, afresh, mocker):
    mocker.patch.object(cupy_calls, "compute_capabilities", return_value=[request.param] * 16)
    return request.param


@pytest.mark.parametrize("name", LAYERS)
def test_an_old_card(old_card, name):
    routes, _ = check(name, "float16")
    assert old_card == 75 or "cudnn" not in {entry.route for entry in routes}
    routes, _ = check(name, dtype="bfloat16")
    assert "cudnn" not in {entry.route for entry in routes if name != "attention"}


@pytest.mark.parametrize("name", ["linear", "convolution_2d", "attention", "n_step_lstm"])
def test_autocast_keeps_float32_where_there_is_no_bfloat16(old_card, name):
    with pytest.warns(UserWarning, match="no bfloat16"):
        assert check(name, "bfloat16")[1] == "float32"


@pytest.mark.parametrize("autotune", [False, True])
def test_another_thread_may_synchronize_at_any_time(afresh, autotune, monkeypatch, tmp_path):
    def synchronize():
        while not done.wait(1e-4):
            try:
                dynchain.cuda.Device().synchronize()
            except RuntimeError as error:
                errors.append(error)

    monkeypatch.setattr("dynchain.backends.cuda.runtime.tuning._remembered", dict)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done, errors, other = threading.Event(), [], threading.Thread(target=synchronize)
    other.start()
    try:
        with dynchain.using_config("autotune", autotune):
            for name in LAYERS:
                for _ in range(20):
                    check(name, "float16")
    finally:
        done.set()
        other.join()
    assert errors == []


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("send", ["send", "to_gpu", "copyto"])
def test_a_pinned_buffer_may_be_refilled_once_it_is_sent(order, send):
    buffer, sent = dynchain.cuda.cupyx.empty_pinned((256, 64), "f", order), dynchain.cuda.cupy.empty((256, 64), "f")
    buffer[...] = expected = numpy.random.rand(256, 64).astype("f")
    busy = dynchain.cuda.cupy.ones(1 << 26, "f")
    for _ in range(2):  # The first round compiles and allocates, which waits.
        buffer[...] = expected
        for _ in range(50):
            busy *= 1
        if send == "copyto":
            dynchain.backend.copyto(sent, buffer)
        else:
            sent = (dynchain.get_device("cuda").send if send == "send" else dynchain.cuda.to_gpu)(buffer)
        buffer[...] = -1
        numpy.testing.assert_array_equal(sent.get(), expected)


def test_device_names():
    assert dynchain.get_device("cuda:0") == dynchain.get_device("cuda") == dynchain.get_device(0)
    with pytest.raises(ValueError, match="no GPU 99"):
        dynchain.get_device("cuda:99")
