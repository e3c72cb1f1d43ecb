"""Layers that an eager GPU step under `autocast` runs in fewer nodes and launches, against float64 on the CPU."""

import contextlib
from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import testing
from dynchain.backends import cudnn
from dynchain.backends.cuda.ops import channel_normalization
from dynchain.backends.cuda.runtime import blas
from dynchain.backends.cuda.runtime.cupy_calls import Runtime, runtime
from dynchain.backends.cudnn import _convolution, _convolution_layer
from dynchain.functions.connection import _convolution as layers
from tests.operations.harness import assert_close
from tests.places import KERNEL_PLACES, NUMPY

TOLERANCE = 2e-2


@pytest.fixture(params=KERNEL_PLACES)
def place(request):
    setting = "auto" if request.param.name == "cudnn" else "never"
    with request.param.active() as active, dynchain.using_config("use_cudnn", setting):
        yield active


def random(*shapes):
    return [numpy.random.randn(*shape).astype("f") for shape in shapes]


def derivatives(place, function, arrays, way="plain"):
    """The result and the gradients of a weighted sum of it, or under 'twice' those of their squares' sum."""
    xs = [dynchain.Variable(place.send(x.astype(float) if place is NUMPY else x)) for x in arrays]
    with dynchain.autocast(None if place is NUMPY else "bfloat16"):
        y = function(*xs)
    weights = numpy.cos(numpy.arange(y.size)).reshape(y.shape[::-1] if way == "turned" else y.shape)
    gy = F.cast(place.send(weights.astype("f")), y.dtype).array
    with dynchain.FunctionHook() if way == "hooked" else contextlib.nullcontext():
        seed = dynchain.Variable(gy.T if way == "turned" else gy)
        gradients = dynchain.grad([y], xs, [seed], enable_double_backprop=way == "twice")
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in xs]
    if way == "twice":
        gradients = dynchain.grad([sum(F.sum(g * g) for g in gradients)], xs[:2])
    return [place.fetch(F.cast(each, "f")) for each in (y, *gradients)]


def agrees(place, function, arrays, way="plain"):
    found = derivatives(place, function, arrays, way)
    with mock.patch.object(runtime, "host_types", Runtime.host_types):  # As it is outside `host_kernels`.
        assert_close(found, derivatives(NUMPY, function, arrays, way), TOLERANCE, way)


def off_boundary(x):
    """The same values, one cell after the start of their memory."""
    return F.concat([x.reshape(-1)[:1], x.reshape(-1)], 0)[1:].reshape(x.shape)


WAYS = ["plain", "turned", "hooked", "twice"]


@pytest.mark.parametrize("way", WAYS)
def test_a_linear_layer_rounds_its_own_input(place, way):
    def layer(x, W, b):
        y = F.linear(x, W, b, 2)
        assert y.creator.inputs[0] is x.node
        return y

    agrees(place, layer, random((3, 7, 13), (5, 13), (5,)), way)


def test_a_linear_layer_keeps_no_float32_input(place):
    x, W = map(dynchain.Variable, place.send(random((4, 8), (2, 8))))
    with dynchain.autocast():
        y = F.linear(x * 2, W)
    assert y.dtype == "bfloat16" and y.creator.inputs[0].data is None


def test_linear_layers_that_share_unaligned_inputs(place):
    def layers(x, W, b):
        x, W = off_boundary(x), off_boundary(W)
        return F.linear(x, W) + F.linear(x, W, off_boundary(b)) + F.linear(x, W, b[::-1])

    agrees(place, layers, random((33, 9), (7, 9), (7,)))


def test_a_linear_layer_whose_products_cannot_go_by_address(place, mocker):
    mocker.patch.object(blas, "multiply", return_value=False)
    agrees(place, lambda x, W, b: sum(F.linear(x, W, b) for _ in range(3)), random((6, 8), (4, 8), (4,)))


def channels_last(x):
    """From (batch, ..., channels)."""
    return F.moveaxis(F.cast(x, dynchain.config.autocast or x.dtype), -1, 1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("x_shape", "W_shape", "options"),
    [
        ((2, 3, 5, 8), (16, 8, 1, 1), {}),
        ((2, 5, 16), (8, 16, 1), {}),
        ((2, 7, 6, 6), (6, 1, 3, 2), {"groups": 6, "stride": 2, "pad": 1}),
    ],
    ids=["1x1", "1", "depthwise"],
)
def test_convolutions_of_channels_last_images(place, x_shape, W_shape, options, way):
    def layer(x, W, b):
        y = F.convolution_nd(channels_last(x), W, b, **options)
        assert y.dtype == float or y.array.strides[1] == 2
        return y

    agrees(place, layer, random(x_shape, W_shape, W_shape[:1]), way)


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("setting", "value", "route"),
    [("use_cudnn", "auto", "kernel"), ("use_cudnn", "always", "cudnn"), ("cudnn_deterministic", True, "cudnn")],
)
def test_a_small_1x1_convolution_is_left_to_cudnn_on_request(setting, value, route):
    x, W = dynchain.get_device(0).send(random((2, 4, 4, 8), (8, 8, 1, 1)))
    with dynchain.autocast(), dynchain.using_config(setting, value), testing.record_routes() as routes:
        F.convolution_2d(channels_last(x), W)
    assert (routes[-1].operation, routes[-1].route) == ("convolution_2d", route)


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize(("use_cudnn", "route"), [("auto", "kernel"), ("always", "cudnn")])
def test_a_small_batch_normalization_is_left_to_cudnn_on_request(use_cudnn, route):
    x, gamma = dynchain.get_device(0).send(random((2, 4, 4, 8), (8,)))
    with dynchain.autocast(), dynchain.using_config("use_cudnn", use_cudnn), testing.record_routes() as routes:
        F.batch_normalization(channels_last(x), gamma, gamma)
    assert (routes[-1].operation, routes[-1].route) == ("batch_normalization", route)


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("autocast", "use_cudnn", "route"),
    [("float16", "auto", "kernel"), ("float16", "always", "cudnn"), (None, "auto", "cudnn")],
)
def test_a_half_precision_relu_is_left_to_cudnn_on_request(autocast, use_cudnn, route):
    x = dynchain.get_device(0).send(numpy.ones(8, "float16"))
    with dynchain.autocast(autocast), dynchain.using_config("use_cudnn", use_cudnn), testing.record_routes() as routes:
        F.relu(x)
    assert (routes[-1].operation, routes[-1].route) == ("relu", route)


@pytest.mark.parametrize(
    ("shape", "is_shifted", "way"),
    [
        *[((2, 5, 3, 8), False, way) for way in WAYS],
        ((2, 5, 3, 8), True, "plain"),
        ((2, 20, 20, 3), False, "plain"),
        ((2, 27, 27, 3), False, "plain"),
    ],
)
def test_a_batch_normalization_goes_by_address(place, mocker, shape, is_shifted, way):
    """A cell put before y moves its gradient off the alignment. The larger shapes take two launches, and three."""
    averages = []

    def layer(x, gamma, beta):
        mean, var = (beta * 2).array, (gamma * gamma).array
        y = F.batch_normalization(channels_last(x), gamma, beta, running_mean=mean, running_var=var, decay=0.5)
        assert y.dtype == float or type(y.creator._statistics[0]) is channel_normalization._EagerLayer
        averages.append([place.fetch(F.cast(each, "f")) if y.dtype != float else each for each in (mean, var)])
        cells = F.moveaxis(y, 1, -1).reshape(-1)
        return F.tanh(F.concat([cells[:1].detach(), cells], 0) if is_shifted else y)

    mocker.patch.dict(vars(runtime), multiprocessors=lambda: 32)
    mocker.patch.multiple(
        channel_normalization,
        _MAX_GATHERED=16,
        _tiling=channel_normalization._tiling.__wrapped__,
        _eager_layer=channel_normalization._eager_layer.__wrapped__,
    )
    agrees(place, layer, random(shape, shape[-1:], shape[-1:]), way)
    assert_close(*averages, TOLERANCE, "running averages")


@pytest.mark.parametrize("groups", [None, 2, 8])
def test_normalizations_of_long_channels_in_one_launch(place, groups):
    def layer(x, gamma, beta):
        x = channels_last(x)
        return F.group_normalization(x, groups, gamma, beta) if groups else F.batch_normalization(x, gamma, beta)

    agrees(place, layer, random((2, 37, 33, 24), (24,), (24,)))


@pytest.mark.parametrize("way", ["plain", "turned"])
@pytest.mark.parametrize("size", [24, 7])
def test_a_gradient_that_also_goes_around_a_normalization(place, size, way):
    def block(x, gamma, beta):
        h = x + F.layer_normalization(x, gamma, beta)
        return h + F.rms_normalization(h, gamma)

    agrees(place, block, random((37, size), (size,), (size,)), way)


@pytest.mark.parametrize("place", KERNEL_PLACES[2:], indirect=True)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("causal", [False, True])
def test_self_attention_on_cudnn(place, causal, way):
    link = L.MultiHeadAttention(32, 2, nobias=True)

    def layer(x, W, out):
        link.qkv.W, link.out.W = W, out
        return link(x, causal=causal)

    x, W, out = random((2, 128, 32), (96, 32), (32, 32))
    with testing.patch("cupy.cudnn.attention_backward") as entry:
        agrees(place, layer, [x, W / 12, out / 6], way)
    assert entry.called


@pytest.fixture
def cudnn_or_its_fallback(place):
    """Without cuDNN, its route is taken with no plans, for which dynchain's own kernels stand in."""
    with contextlib.ExitStack() as stack:
        if place.name != "cudnn":
            choose = layers.ROUTES.choose

            def unplanned(name, *key):
                return _convolution._Unplanned(
                    _convolution.Problem(_convolution._DIRECTIONS[name], *key[:5]), OSError()
                )

            def route(x, *arguments, **options):
                return cudnn if x.itemsize == 2 else choose(x, *arguments, **options)

            stack.enter_context(mock.patch.object(_convolution, "_cached_plan", unplanned))
            stack.enter_context(mock.patch.object(layers.ROUTES, "choose", route))
            stack.enter_context(mock.patch.object(layers, "can_use_tensor_cores", lambda x: True))
        yield


@pytest.mark.parametrize(
    ("function", "shapes", "way"),
    [
        *[(F.convolution_nd, [(2, 5, 4, 8), (6, 8, 3, 2), (6,)], way) for way in WAYS],
        (F.deconvolution_nd, [(2, 3, 2, 6), (6, 8, 3, 2), (8,)], "turned"),
        (F.convolution_nd, [(2, 7, 8), (8, 8, 3)], "plain"),
    ],
)
def test_a_convolution_on_cudnn_goes_by_address(place, cudnn_or_its_fallback, function, shapes, way):
    def layer(x, *parameters):
        y = function(channels_last(x), *parameters, stride=2, pad=1)
        assert y.dtype == float or type(y.creator._layer) is _convolution_layer._Lowered
        return y

    agrees(place, layer, random(*shapes), way)


@pytest.mark.parametrize(("W_shape", "groups"), [((6, 8, 3, 2), 1), ((8, 1, 3, 2), 8)])
def test_options_that_are_lists_do_not_plan_a_layer_again(place, cudnn_or_its_fallback, W_shape, groups):
    x, W = place.send(random((2, 5, 4, 8), W_shape))
    with dynchain.autocast():
        x = channels_last(dynchain.Variable(x))
        first, second = (F.convolution_2d(x, W, stride=2, pad=[1, 1], groups=groups) for _ in range(2))
    assert first.creator._layer is second.creator._layer is not None


@pytest.mark.parametrize("name", ["forward", "backward_data", "backward_filter"])
def test_a_patch_of_cudnn_sees_a_convolution_that_goes_by_address(place, cudnn_or_its_fallback, name):
    with mock.patch.object(cudnn, f"convolution_{name}", wraps=getattr(cudnn, f"convolution_{name}")) as entry:
        arrays = random((2, 5, 4, 8), (6, 8, 3, 2))
        agrees(place, lambda x, W: F.convolution_2d(channels_last(x), W, stride=2, pad=1), arrays)
    assert entry.call_count == 1


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_many_pieces_at_any_alignment(at, dtype):
    pieces = [numpy.arange(n).astype(dtype) for n in (0, 16, 4, 17001, 1, 2, 9003, *range(70))]
    with at.active():
        for shift in (0, 1):  # The second call finds the first one's plan.
            joined = F.concat([at.send(piece + shift) for piece in pieces], 0)
            numpy.testing.assert_array_equal(at.fetch(joined), numpy.concatenate(pieces) + shift)
