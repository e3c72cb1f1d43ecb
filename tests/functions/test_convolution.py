import contextlib
import random
from unittest import mock

import numpy
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain import testing
from dynchain.backends.cpu.convolution import NumPyConvolution
from dynchain.backends.cuda.ops.convolution.general import KernelConvolution
from dynchain.backends.layout import is_channels_last
from dynchain.backends.specs.tensor_core import should_use_cudnn_tensor_core
from dynchain.utils._dtypes import as_dtype
from dynchain.utils.type_check import InvalidType
from tests.operations.harness import TOLERANCE, assert_close, channels_last, contiguous
from tests.places import NUMPY, PLACES, Place
from tests.records import convolution as reference

ADJUST = "chainer.functions.connection.convolution_2d.Convolution2DFunction._tensor_core_adjust_algo"


def uniform(*shape, dtype="f"):
    return numpy.random.uniform(-1, 1, shape).astype(dtype)


def products(place, x, W, gy, layout=contiguous, **options):
    """y and the gradients of x and W, as Variables."""
    x, W, gy = (dynchain.Variable(array) for array in (layout(place.send(x)), place.send(W), layout(place.send(gy))))
    y = F.convolution_nd(x, W, **options)
    return [y, *dynchain.grad([y], [x, W], [gy])]


@contextlib.contextmanager
def column_budget(elements):
    with (
        mock.patch.object(NumPyConvolution, "column_budget", lambda self, size: elements),
        mock.patch.object(KernelConvolution, "column_budget", lambda self, size: elements),
    ):
        yield


@pytest.mark.parametrize("at", PLACES)
@given(data=st.data())
def test_any_geometry_in_pieces_of_any_size(at, data):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * len(ksize)))

    # Each window size is a kernel of its own, and building one for the host is slow.
    ksize = data.draw(st.sampled_from([(3,), (3, 3), (1, 1)] + [(2, 5), (2, 1, 3)] * (at.name != "host_kernels")))
    size, stride, pad, dilate = per_axis(1, 7), per_axis(1, 4), per_axis(0, 4), per_axis(1, 3)
    batch, groups, inputs, outputs = (data.draw(st.sampled_from(n)) for n in ([1, 3], [1, 2], [1, 4], [1, 4, 9]))
    options = {"stride": stride, "pad": pad, "cover_all": data.draw(st.booleans()), "dilate": dilate}
    out = reference.windows_in(size, ksize, **options)
    assume(min(out) > 0)
    shapes = (batch, groups * inputs, *size), (groups * outputs, inputs, *ksize), (batch, groups * outputs, *out)
    x, W, gy = (uniform(*shape) for shape in shapes)
    with at.active(), column_budget(data.draw(st.sampled_from([1, 200, 2000, 10**9]))):
        layout = data.draw(st.sampled_from([contiguous, channels_last]))
        y, gx, gW = map(at.fetch, products(at, x, W, gy, layout, groups=groups, **options))
    assert_products(x, W, gy, [y, gx, gW], groups, options)


def assert_products(x, W, gy, actual, groups, options):
    (y, gx, gW), size, ksize = actual, x.shape[2:], W.shape[2:]
    stride, pad, dilate = options["stride"], options["pad"], options["dilate"]
    expected_gW = numpy.zeros((len(W), x.shape[1], *ksize))
    for tap, window, cell in reference.links(size, gy.shape[2:], ksize, stride, pad, dilate):
        expected_gW[tap] += gy[window].T @ x[cell]
    expected = [
        reference.convolution(x, W, groups=groups, **options),
        reference.deconvolution(gy, W, None, stride, pad, size, dilate, groups),
        expected_gW * reference.ungrouped(numpy.ones(W.shape), groups),
    ]
    assert_close([y, gx, reference.ungrouped(gW, groups)], expected, 2e-5, "product")


@pytest.mark.parametrize("seed", range(40))
def test_numpy_on_images_large_enough_for_a_product_each(seed):
    choose = random.Random(seed).choice
    size = choose([(9, 11), (40, 2), (3, 30), (5, 4, 5), (90,)])
    ksize, dilate = (tuple(choose(among) for _ in size) for among in ([1, 3, 3, 5], [1, 1, 2]))
    # Most keep the image's size, which lets whole planes be copied.
    pad = tuple((k - 1) * d // 2 + choose([0] * 7 + [1]) for k, d in zip(ksize, dilate))
    options = {"stride": (choose([1, 1, 1, 2]),) * len(size), "pad": pad, "cover_all": False, "dilate": dilate}
    groups, inputs, outputs = choose([1, 2]), choose([1, 5]), choose([1, 3])
    x, W = uniform(2, groups * inputs, *size), uniform(groups * outputs, inputs, *ksize)
    gy = uniform(2, len(W), *reference.windows_in(size, ksize, **options))
    with column_budget(choose([1, 500, 10**9])):
        actual = [v.array for v in products(NUMPY, x, W, gy, groups=groups, **options)]
    assert_products(x, W, gy, actual, groups, options)


def test_a_nan_at_the_end_of_a_row_does_not_reach_the_start_of_the_next():
    x = numpy.zeros((1, 1, 9, 9), "f")
    x[0, 0, 4, 8] = numpy.nan
    y = F.convolution_2d(x, uniform(1, 1, 3, 3), pad=1).array[0, 0]
    assert numpy.argwhere(numpy.isnan(y)).tolist() == [[i, j] for i in (3, 4, 5) for j in (7, 8)]


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (8, 2)])
def test_channels_last_is_kept(groups, stride, place):
    size = 4 // stride
    arrays = uniform(2, 8, 4, 4), uniform(8, 8 // groups, 3, 3), uniform(2, 8, size, size)
    y, gx, gW = products(place, *arrays, channels_last, stride=stride, pad=1, groups=groups)
    assert is_channels_last(y.array) and is_channels_last(gx.array) and gW.array.flags.c_contiguous


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("use_cudnn", "autocast", "route"),
    [("auto", None, "cudnn"), ("auto", "float16", "kernel"), ("always", "float16", "cudnn")],
)
def test_the_route_of_depthwise_filters(use_cudnn, autocast, route):
    x, W = dynchain.get_device(0).send((uniform(2, 8, 5, 5), uniform(8, 1, 3, 3)))
    with dynchain.using_config("use_cudnn", use_cudnn), dynchain.autocast(autocast), testing.record_routes() as routes:
        F.convolution_2d(x, W, groups=8)
    assert routes[-1].route == route


@pytest.mark.parametrize(
    ("x_dtype", "W_dtype"), [("float16", "float32"), ("float32", "float64"), ("float32", "float16")]
)
@pytest.mark.parametrize("name", ["convolution", "deconvolution"])
def test_filters_of_another_dtype(name, x_dtype, W_dtype, place):
    arrays = uniform(2, 3, 5, 5, dtype=x_dtype), uniform(3, 3, 3, 3, dtype=W_dtype), uniform(3, dtype=x_dtype)
    results = []
    for inputs in (arrays, [x.astype("f") for x in arrays]):
        xs = [dynchain.Variable(place.send(x)) for x in inputs]
        y = getattr(F, f"{name}_2d")(*xs, stride=2)
        results.append(list(map(place.fetch, [y, *dynchain.grad([F.sum(y)], xs)])))
    assert [x.dtype for x in results[0]] == [x_dtype, x_dtype, W_dtype, x_dtype]
    assert_close(*results, 5e-3, "array")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "groups"), [("convolution_2d", 1), ("convolution_2d", 8), ("deconvolution_2d", 1)])
def test_autocast(name, groups, dtype, place):
    arrays = uniform(2, 8, 5, 5), uniform(8, 8 // groups, 3, 3), uniform(8)

    def layer(*xs):
        return getattr(F, name)(*xs, stride=2, groups=groups)

    def results(precision):
        xs = tuple(dynchain.Variable(place.send(x)) for x in arrays)
        with dynchain.autocast(precision):
            with testing.record_routes() as routes:
                y = layer(*xs)
            tangent = dynchain.jvp(layer, xs, xs)[1]
        assert (name, place.route) in [entry[:2] for entry in routes]
        gx = dynchain.grad([F.sum(y)], xs[:1], enable_double_backprop=True)[0]
        second = dynchain.grad([F.sum(gx * gx)], xs[1:2])
        return list(map(place.fetch, [y, tangent, *dynchain.grad([F.sum(y)], xs), *second]))

    actual = results(dtype)
    assert [x.dtype.name for x in actual] == [dtype] * 2 + ["float32"] * 4
    assert_close(actual, results(None), TOLERANCE[dtype], "array")


def test_dtypes_that_autocast_mixed_are_refused_outside_it():
    x, W, b = uniform(1, 1, 3, 3, dtype="e"), uniform(1, 1, 3, 3), uniform(1)
    with dynchain.autocast("float16"):
        F.convolution_2d(x, W, b)
    with pytest.raises(InvalidType, match="one dtype"):
        F.convolution_2d(x, W, b)


@pytest.mark.parametrize("deterministic", [False, True])
def test_dilated_ones(deterministic, place):
    ones = numpy.ones((1, 1, 3, 3), "f")
    with dynchain.using_config("cudnn_deterministic", deterministic):
        y, gx, _ = map(place.fetch, products(place, ones, ones, ones, pad=2, dilate=2))
    assert y[0, 0].tolist() == gx[0, 0].tolist() == [[4, 2, 4], [2, 1, 2], [4, 2, 4]]


def test_half_precision_sums_overflow_only_if_the_result_does(place):
    x, gy = numpy.ones((4, 1, 5, 5), "e"), numpy.full((4, 1, 2, 2), 30000, "e")
    gy[2:] *= -1
    with column_budget(1):
        gW = products(place, x, numpy.zeros((1, 1, 3, 3), "e"), gy, stride=2)[2]
    assert not place.fetch(gW).any()


@pytest.mark.parametrize(
    ("setting", "tf32", "allowed"),
    [
        ("auto", False, ["float16", "bfloat16"]),
        ("auto", True, ["float16", "bfloat16", "float32"]),
        ("always", False, ["float16", "bfloat16", "float32", "float64"]),
        ("never", True, []),
    ],
)
def test_when_tensor_cores_are_allowed(setting, tf32, allowed):
    with dynchain.using_config("use_cudnn_tensor_core", setting), dynchain.using_config("allow_tf32", tf32):
        names = ("float16", "bfloat16", "float32", "float64")
        assert [name for name in names if should_use_cudnn_tensor_core(as_dtype(name))] == allowed


@pytest.mark.parametrize("autospec", [False, True])
@pytest.mark.parametrize("setting", ["always", "auto", "never"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_math_mode_is_adjusted_only_for_tensor_cores(dtype, setting, autospec, place):
    x, W = place.send(uniform(2, 8, 5, 5, dtype=dtype)), place.send(uniform(8, 8, 3, 3, dtype=dtype))
    with dynchain.using_config("use_cudnn_tensor_core", setting), testing.patch(ADJUST, autospec=autospec) as adjust:
        y = F.convolution_2d(dynchain.Variable(x), W)
    expected = place.name == "cudnn" and (dtype, setting) in {
        ("float16", "auto"),
        ("float16", "always"),
        ("float32", "always"),
    }
    assert adjust.call_count == y.creator.spec.tensor_core == expected


def test_a_patched_adjustment_still_runs():
    node = F.convolution_2d(dynchain.Variable(uniform(1, 1, 3, 3)), uniform(1, 1, 3, 3)).creator
    with testing.patch(ADJUST) as adjust:
        node._tensor_core_adjust_algo()
    assert adjust.called and node.spec.tensor_core


ENTRIES = {
    "cupy.cudnn": ("convolution_forward", "convolution_backward_data", "convolution_backward_filter"),
    "cupy.cuda.cudnn": ("convolutionForward", "convolutionBackwardData_v3", "convolutionBackwardFilter_v3"),
}
# Function, spatial axes, options, W's dtype, and whether cuDNN takes it.
CALLS = [
    ("convolution_2d", 2, {}, "f", True),
    ("convolution_2d", 2, {"dilate": 2, "pad": 2, "groups": 2}, "f", True),
    ("convolution_2d", 2, {"cover_all": True}, "f", False),
    ("convolution_2d", 2, {}, "d", False),
    ("convolution_nd", 3, {}, "f", True),
    ("convolution_nd", 4, {}, "f", False),
    ("deconvolution_2d", 2, {"stride": 2}, "f", True),
    ("deconvolution_2d", 2, {"stride": 2, "outsize": (8, 8)}, "f", False),
    ("deconvolution_nd", 3, {}, "f", True),
    ("deconvolution_nd", 3, {}, "d", False),
]


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("level", ENTRIES)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("setting", ["always", "auto", "never"])
@pytest.mark.parametrize(("name", "ndim", "options", "W_dtype", "accepted"), CALLS)
def test_entry_points(name, ndim, options, W_dtype, accepted, setting, deterministic, level):
    arrays = uniform(2, 4, *[4] * ndim), uniform(4, 4 // options.get("groups", 1), *[3] * ndim, dtype=W_dtype)
    x, W = (dynchain.Variable(Place("cudnn").send(array)) for array in arrays)
    expected = int(accepted and setting != "never")
    with contextlib.ExitStack() as stack:
        stack.enter_context(dynchain.using_config("cudnn_deterministic", deterministic))
        entries = [stack.enter_context(testing.patch(f"{level}.{entry}")) for entry in ENTRIES[level]]
        with dynchain.using_config("use_cudnn", setting):
            y = F.sum(getattr(F, name)(x, W, **options))
        first = [0, expected, 0] if name.startswith("de") else [expected, 0, 0]
        assert [entry.call_count for entry in entries] == first
        # Backward follows forward's route, whatever the setting is by then.
        with dynchain.using_config("use_cudnn", "never" if expected else "always"):
            y.backward()
        assert [entry.call_count for entry in entries] == [expected] * 3


@pytest.mark.gpu
@pytest.mark.cudnn
def test_a_deterministic_backward_searches_for_no_algorithm():
    x, W = (dynchain.Variable(Place("cudnn").send(uniform(*shape))) for shape in ((3, 5, 7, 9), (2, 5, 3, 3)))
    y = F.sum(F.convolution_2d(x, W))
    with dynchain.using_config("cudnn_deterministic", True), testing.patch("cupy.cuda.cudnn") as library:
        y.backward()
    assert library.convolutionBackwardData_v3.called and library.convolutionBackwardFilter_v3.called
    assert not library.getConvolutionBackwardDataAlgorithm.called
    assert not library.getConvolutionBackwardFilterAlgorithm.called
