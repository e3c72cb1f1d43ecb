"""The normalizations on hard inputs, at sizes that reach every way of launching their kernels, and their routes."""

import contextlib
from unittest import mock

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain import testing
from dynchain.backends.cuda.ops import channel_normalization as kernels
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.utils._dtypes import as_dtype
from tests.operations.harness import TOLERANCE, assert_close, channels_last, contiguous
from tests.places import KERNEL_PLACES, NUMPY, Place
from tests.records import normalization as reference

OWN_KERNELS = KERNEL_PLACES[:2]
OWN_ROUTES = [pytest.param(NUMPY, id="numpy"), *OWN_KERNELS]
CALLS = {
    "batch": F.batch_normalization,
    "group": lambda x, gamma, beta: F.group_normalization(x, 2, gamma, beta),
    "instance": F.instance_normalization,
    "layer": F.layer_normalization,
    "rms": lambda x, gamma, beta: F.rms_normalization(x, gamma),
}


def draw(kind, shape, dtype="float32", offset=0):
    """x, gamma, beta and gy. The parameters are float32, or float64 beside float64."""
    rng, dtype = numpy.random.default_rng(shape), as_dtype(dtype)
    x, gy = rng.standard_normal((2, *shape))
    gamma, beta = rng.uniform(0.5, 1.5, (2, shape[-1 if kind in ("layer", "rms") else 1]))
    wide = "float64" if dtype.itemsize == 8 else "float32"
    return (x + offset).astype(dtype), gamma.astype(wide), (beta - 1).astype(wide), gy.astype(dtype)


def results(function, arrays, place=NUMPY, layout=contiguous):
    """The output, and the gradients of all arrays but the last, which is gy."""
    *xs, gy = (dynchain.Variable(layout(place.send(array))) for array in arrays)
    y = function(*xs)
    gradients = dynchain.grad([y], xs, [gy])
    assert all(value is None or value.dtype == x.dtype for value, x in zip((y, *gradients), (xs[0], *xs)))
    return [place.fetch(value) for value in (y, *gradients) if value is not None]


def exact(function, arrays):
    return results(function, [array.astype(float) for array in arrays])


@contextlib.contextmanager
def as_on_a_large_gpu(place):
    """The host runs kernels in as many parts as a real GPU would, and folds them sooner."""
    with place.active(), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernels, "is_eager", lambda: False))  # Which would take one launch.
        if not place.on_gpu:
            stack.enter_context(mock.patch.dict(vars(runtime), multiprocessors=lambda: 32))
            stack.enter_context(mock.patch.object(kernels, "_MAX_GATHERED", 64))
            stack.enter_context(mock.patch.object(kernels, "_tiling", kernels._tiling.__wrapped__))
        yield


@pytest.mark.parametrize("at", OWN_ROUTES)
@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "layout"),
    [
        ("batch", (9, 24, 13, 11), "bfloat16", channels_last),
        ("batch", (21, 16, 17, 13), "bfloat16", channels_last),
        ("batch", (5, 520, 1, 1), "bfloat16", channels_last),
        ("batch", (2600, 3), "float32", contiguous),
        ("batch", (19, 3, 11, 13), "float32", contiguous),
        ("batch", (1, 2, 170, 130), "float32", contiguous),
        ("batch", (150, 5, 8, 8), "float64", contiguous),
        ("group", (2, 40, 25, 23), "bfloat16", channels_last),
        ("group", (3, 10, 31, 27), "float32", contiguous),
        ("group", (2, 502, 2, 2), "bfloat16", channels_last),
        ("instance", (3, 70, 3, 5), "float32", contiguous),
        ("instance", (2, 8, 50, 47), "bfloat16", channels_last),
        ("layer", (70, 768), "bfloat16", contiguous),
        ("layer", (1100, 24), "float32", contiguous),
        ("layer", (5, 1001), "float32", contiguous),
        ("layer", (35, 2051), "float32", contiguous),
        ("rms", (5, 8000), "float16", contiguous),
    ],
)
def test_larger_arrays(kind, shape, dtype, layout, at):
    arrays = draw(kind, shape, dtype)
    with as_on_a_large_gpu(at):
        actual = results(CALLS[kind], arrays, at, layout)
    expected = exact(CALLS[kind], arrays)
    assert_close(actual[:2], expected[:2], TOLERANCE[dtype] / 4, "y and gx")
    assert_close(actual[2:], expected[2:], TOLERANCE[arrays[1].dtype.name], "parameter gradient")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("batch", (21, 64, 112, 112)),
        ("batch", (32, 1024, 14, 14)),
        ("batch", (128, 64, 8, 8)),
        ("batch", (128, 512, 1, 1)),
        ("group", (8, 320, 32, 32)),
        ("layer", (16384, 768)),
        ("rms", (300, 16384)),
    ],
)
def test_real_sizes_are_right_and_repeatable(kind, shape):
    arrays = draw(kind, shape, "bfloat16")
    expected = [y.flat[::97] for y in results(CALLS[kind], [array.astype("float32") for array in arrays])]
    for at in map(Place, ["kernel", "cudnn"] if kind == "batch" else ["kernel"]):
        for layout in (contiguous, channels_last):
            with at.active():
                first, second = (results(CALLS[kind], arrays, at, layout) for _ in range(2))
            label = f"{at.name}, {layout.__name__}"
            assert_close([y.flat[::97] for y in first], expected, 1e-2, label)
            assert all(numpy.array_equal(a.view("u2"), b.view("u2")) for a, b in zip(first[:2], second)), label
            assert all(numpy.array_equal(a, b) for a, b in zip(first[2:], second[2:])), label


@pytest.mark.parametrize("at", OWN_KERNELS)
@given(data=st.data())
def test_any_axes_and_memory_order(at, data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 3, 5, 9]), min_size=2, max_size=4)))
    order = data.draw(st.permutations(range(len(shape))))
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1)))))
    x, _, _, gy = draw("batch", (7, *shape))
    axes, order = (0, *[axis + 1 for axis in axes]), (*[axis + 1 for axis in order], 0)
    order = data.draw(st.sampled_from([order, order[::-1]]))
    gamma, beta = x.max(axes), gy.max(axes)
    arrays = x, numpy.asarray(gamma), numpy.asarray(beta), gy

    def layout(array):
        return (
            array.transpose(order).copy().transpose(numpy.argsort(order).tolist()) if array.shape == x.shape else array
        )

    def function(*xs):
        return F.batch_normalization(*xs, axis=axes)

    expected = exact(function, arrays)
    assert_close(expected[:1], [reference.batch_normalization(x.astype(float), gamma, beta, axis=axes)], 1e-9, "y")
    for place in (NUMPY, at):
        with place.active():
            assert_close(results(function, arrays, place, layout), expected, 2e-5, place.name)


@pytest.mark.parametrize("kind", CALLS)
def test_agrees_with_pytorch(kind):
    torch = pytest.importorskip("torch")
    nn = torch.nn.functional
    function = {
        "batch": lambda x, gamma, beta: nn.batch_norm(x, None, None, gamma, beta, True, eps=2e-5),
        "group": lambda x, gamma, beta: nn.group_norm(x, 2, gamma, beta),
        "instance": lambda x, gamma, beta: nn.instance_norm(x, weight=gamma, bias=beta),
        "layer": lambda x, gamma, beta: nn.layer_norm(x, gamma.shape, gamma, beta),
        "rms": lambda x, gamma, beta: nn.rms_norm(x, gamma.shape, gamma, 1e-6),
    }[kind]
    for shape in [(300, 6, 2, 3), (3, 6, 90, 70)]:
        arrays = draw(kind, shape, "float64")
        *xs, gy = (torch.tensor(array, requires_grad=True) for array in arrays)
        y = function(*xs)
        expected = [g.detach() for g in (y, *torch.autograd.grad(y, xs, gy, allow_unused=True)) if g is not None]
        assert_close(results(CALLS[kind], arrays), [g.numpy() for g in expected], 1e-9, "result")


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("kind", ["batch", "group", "instance", "layer"])
def test_a_large_offset_costs_no_accuracy(kind, layout, place):
    arrays = draw(kind, (6, 8, 5, 24), offset=1e4)
    with place.active():
        actual = results(CALLS[kind], arrays, place, layout)
    # cuDNN keeps the mean in float32, which at this offset is exact to 5e-4.
    assert_close(actual, exact(CALLS[kind], arrays), 1e-2 if place.name == "cudnn" else 2e-5, "result")


@pytest.mark.parametrize("at", OWN_ROUTES)
@pytest.mark.parametrize("where", [0, -1])
def test_one_outlier_costs_no_accuracy(where, at):
    arrays = draw("batch", (30000, 3))
    arrays[0][where] = 1e4
    with at.active():
        y = results(F.batch_normalization, arrays, at)[0]
    numpy.testing.assert_allclose(y, exact(F.batch_normalization, arrays)[0], rtol=2e-5, atol=2e-5)


def unit(place, size, dtype="float32"):
    return place.send(numpy.ones(size, dtype)), place.send(numpy.zeros(size, dtype))


def test_cancellation(place):
    constant = numpy.tile(numpy.float32([100.1, 255.3]), (1000, 1))
    steps = numpy.float32(1e4 + numpy.arange(4))[:, None]
    with place.active():
        flat = place.fetch(F.batch_normalization(place.send(constant), *unit(place, 2)))
        spread = place.fetch(F.batch_normalization(place.send(steps), *unit(place, 1)))
    assert abs(flat).max() < 1e-2
    numpy.testing.assert_allclose(spread[:, 0], [-1.34163, -0.44721, 0.44721, 1.34163], atol=2e-5)


@pytest.mark.parametrize("kind", CALLS)
def test_squares_of_half_precision_do_not_overflow(kind, place):
    x, gamma, beta, gy = draw(kind, (3, 8, 2, 24), "float16")
    arrays = x * 10000, gamma, beta, gy * 1000
    with place.active():
        assert_close(results(CALLS[kind], arrays, place), exact(CALLS[kind], arrays), 2e-3, "result")


@pytest.mark.parametrize("at", [0, -1])
def test_an_outlier_costs_batch_statistics_no_accuracy(place, at):
    x = numpy.zeros((60000, 8), "f")
    x[at] = 1000.1
    y = F.batch_normalization(place.send(x), *unit(place, 8), eps=1e-12)
    numpy.testing.assert_allclose(place.fetch(y)[at], (len(x) - 1) ** 0.5, 1e-4)


def test_layer_normalization_inside_a_residual_branch(place):
    def gradients():
        x, gamma, beta = (dynchain.Variable(place.send(array.astype("f"))) for array in arrays)
        h = x * x
        F.sum(F.sin(h + F.layer_normalization(h, gamma, beta))).backward()
        return x.grad, gamma.grad, beta.grad

    arrays = [numpy.random.uniform(-1, 1, shape) for shape in ((5, 8), 8, 8)]
    with dynchain.testing.record_routes():  # Observed, so the two gradients are added by a node.
        expected = list(map(place.fetch, gradients()))
    for actual, wanted in zip(gradients(), expected):
        numpy.testing.assert_allclose(place.fetch(actual), wanted, 1e-4, 1e-5)


def test_large_batches(place):
    with place.active():
        one, zero = unit(place, 1)
        fixed = F.fixed_batch_normalization(place.send(numpy.ones((65536, 1), "f")), one, zero, zero, one)
        trained = F.batch_normalization(place.send(numpy.ones((880802, 1), "f")), one, zero)
        numpy.testing.assert_allclose(place.fetch(fixed), 0.99999, atol=1e-6)
        assert not place.fetch(trained).any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_over_two_billion_elements(kind):
    xp = dynchain.get_device(0).xp
    x = dynchain.Variable(xp.zeros((2**21 + 8, 1024), "float16"))
    x.array[-1, -1] = 1000
    y = CALLS[kind](x, xp.ones(1024, "float32"), xp.zeros(1024, "float32"))
    count = x.shape[0 if kind == "batch" else 1]
    assert float(y.array[-1, -1]) == pytest.approx((count - 1) ** 0.5, rel=2e-3)
    assert float(y.array[0, 0]) == 0


@pytest.mark.parametrize("bad", [numpy.nan, numpy.inf])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_value_that_is_not_finite_spoils_only_its_channel(bad, place):
    x, gamma, beta, _ = draw("batch", (7, 3))
    x[2, 1] = bad
    with place.active():
        y = place.fetch(F.batch_normalization(*map(place.send, (x, gamma, beta))))
    assert numpy.isnan(y[:, 1]).all()
    assert numpy.isfinite(y[:, ::2]).all()


@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
def test_channels_last_is_kept(kind, place):
    x, gamma, beta, gy = draw(kind, (3, 8, 2, 4))
    with place.active():
        x = dynchain.Variable(channels_last(place.send(x)))
        y = CALLS[kind](x, place.send(gamma), place.send(beta))
        (gx,) = dynchain.grad([y], [x], [dynchain.Variable(place.send(gy))])
    assert y.array.strides == gx.array.strides == x.array.strides


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_running_statistics_are_updated_in_place(dtype, place):
    x, gamma, beta, _ = draw("batch", (7, 3))
    with place.active():
        both = place.send(numpy.full((3, 2), 2, dtype))
        call = {"running_mean": both[:, 0], "running_var": dynchain.Variable(both[:, 1]), "decay": 0.75}
        F.batch_normalization(*map(place.send, (x, gamma, beta)), **call)
        with dynchain.using_config("in_recomputing", True):
            F.batch_normalization(*map(place.send, (x, gamma, beta)), **call)
    numpy.testing.assert_allclose(place.fetch(both).T, 1.5 + numpy.array([x.mean(0), x.var(0, ddof=1)]) / 4, 1e-6)


def test_bad_running_statistics(place):
    x, (gamma, beta), (var, mean) = place.send(numpy.ones((4, 2), "f")), unit(place, 2), unit(place, 2)
    with pytest.raises(TypeError, match="running_var is None"):
        F.batch_normalization(x, gamma, beta, running_mean=mean)
    with pytest.raises(dynchain.utils.type_check.InvalidType, match=r"running_var of shape \(2,\)"):
        F.batch_normalization(x, gamma, beta, running_mean=mean, running_var=var[:1])
    if place.on_gpu:
        with pytest.raises(TypeError, match="one device"):
            F.batch_normalization(x, gamma, beta, running_mean=mean, running_var=place.fetch(var))
    assert not place.fetch(mean).any()


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("use_cudnn", ["always", "auto", "never"])
@pytest.mark.parametrize("gamma_shape", [(3,), (3, 4)])
def test_entry_points(gamma_shape, use_cudnn, deterministic):
    xp = dynchain.get_device(0).xp
    x, one = dynchain.Variable(xp.ones((2, 3, 4, 5), "f")), xp.ones(gamma_shape, "f")
    with (
        testing.patch("cupy.cudnn.batch_normalization_forward_training") as training,
        testing.patch("cupy.cuda.cudnn.batchNormalizationForwardTraining") as library,
        testing.patch("cupy.cudnn.batch_normalization_forward_inference") as inference,
        testing.patch("cupy.cudnn.batch_normalization_backward") as backward,
        dynchain.using_config("cudnn_deterministic", deterministic),
    ):
        with dynchain.using_config("use_cudnn", use_cudnn):
            loss = F.sum(F.batch_normalization(x, one, one) + F.fixed_batch_normalization(x, one, one, one, one))
        with dynchain.using_config("use_cudnn", "always" if use_cudnn == "never" else "never"):
            loss.backward()
    calls = int(use_cudnn != "never" and len(gamma_shape) == 1)
    assert [entry.call_count for entry in (training, library, inference, backward)] == [calls] * 4


def test_normalize_has_a_gradient_at_zero(place):
    y, gx = results(F.normalize, [numpy.float32([[0, 0], [1e-5, 0]]), numpy.ones((2, 2), "f")], place)
    numpy.testing.assert_allclose(y, [[0, 0], [0.5, 0]], 1e-6)
    numpy.testing.assert_allclose(gx, [[1e5, 1e5], [2.5e4, 5e4]], 1e-5)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_whitening_a_singular_covariance(scale):
    x = numpy.random.standard_normal((5, 8)) * scale
    y = F.decorrelated_batch_normalization(x, groups=1).array
    assert_close([y], [reference.decorrelated(x, 1)], 1e-6, "y")
