"""The kernels that a step's first call builds."""

import contextlib
from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends.cuda.codegen import interpreter
from dynchain.backends.cuda.runtime.kernel import Kernel
from dynchain.backends.formulas import Formula
from dynchain.backends.ir import limits, numpy_code, scalar
from dynchain.backends.layout import channels_last
from dynchain.compiler import head_start
from dynchain.compiler.versions import as_in_a_graph
from dynchain.utils._dtypes import as_dtype
from tests.places import KERNEL_PLACES


@contextlib.contextmanager
def from_cold():
    """No kernel counts as built at first."""
    built, build = set(), Kernel.build

    def noted(kernel):
        build(kernel)
        built.add(kernel)

    with mock.patch.multiple(Kernel, build=noted, is_built=lambda kernel: kernel in built):
        yield


@contextlib.contextmanager
def launched():
    with mock.patch.object(Kernel, "launch", autospec=True, side_effect=Kernel.launch) as launch:
        yield (kernels := set())
    kernels.update(call.args[0] for call in launch.call_args_list)


LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(3, 1, 0, 2),
    lambda x: x[:, ::-1, 1:, ::3],
    lambda x: x[0, 0, 0, 1:],
    lambda x: x.reshape(-1, 64).T,
    lambda x: x[:0],
    lambda x: x[1, 1, 1, 1, ...],
]


def test_one_kernel_serves_formulas_in_all_layouts(place):
    x = numpy.random.RandomState(0).randn(4, 4, 16, 16).astype("f")
    arrays = [(layout(x), layout(place.send(x))) for layout in LAYOUTS]
    arrays = [(a, b, *[each[..., :1] if each.ndim else each for each in (a, b)]) for a, b in arrays]
    with from_cold(), launched() as kernels, as_in_a_graph(tunes=True):
        results = [F.cast(dynchain.Variable(b) * column, "float16").array for _, b, _, column in arrays]
    assert len(kernels) == 1
    for (a, _, column, _), result in zip(arrays, results):
        numpy.testing.assert_array_equal(place.fetch(result), (a * column).astype("float16"))


@numpy.errstate(all="ignore")
def test_each_interpreted_primitive_is_numpys(place):
    """Two are left open at 0: a variance comes with an eps, and a factor that vanishes with no NaN."""
    special = numpy.float32([-numpy.inf, -2.5, -1, 0, 0.3, 1, 7, numpy.inf, numpy.nan])
    for primitive in [each for each in interpreter._KNOWN if each.cuda in interpreter._TEXTS]:
        count = 1 + ("{1}" in primitive.cuda) + ("{2}" in primitive.cuda)
        values = special[special != 0] if primitive in (scalar.inverse_deviation, limits.vanishing) else special
        operands, arrays = tuple(map(scalar.operand, "abc"[:count])), numpy.meshgrid(*[values] * count)
        first = operands[0] > 0 if primitive.name in ("keep", "select") else operands[0]
        function = Formula(primitive.name, operands, (primitive(first, *operands[1:]) * 1.5,))
        with from_cold(), launched() as kernels, as_in_a_graph(tunes=True):
            actual = function(*map(place.send, arrays))
        assert [kernel._name for kernel in kernels] == ["interpret"]
        (expected,) = numpy_code.evaluate(function, tuple([x.astype(float) for x in arrays]), None, None)
        numpy.testing.assert_allclose(place.fetch(actual), expected, 3e-6, 1e-7, err_msg=primitive.cuda)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), channels_last(4)])
def test_forward_builds_the_kernels_of_a_depthwise_gradient(place, order, mocker):
    image = place.send(numpy.ones((2, 8, 8, 8), "f")).transpose(numpy.argsort(order))
    x, W = dynchain.Variable(image), dynchain.Variable(place.send(numpy.ones((8, 1, 3, 3), "f")))
    started = mocker.patch.object(Kernel, "start_building", autospec=True)
    with as_in_a_graph(tunes=True), dynchain.using_config("use_cudnn", "never"):
        y = F.convolution_2d(x, W, stride=2, pad=1, groups=8)
        ahead, y.grad = {call.args[0] for call in started.call_args_list}, y.array
        with launched() as kernels:
            y.backward()
    needed = {kernel for kernel in kernels if kernel._name.startswith("depthwise")}
    assert len(needed) == 2 and needed <= ahead


def test_the_head_start_covers_a_plain_first_call(place):
    layers = L.EmbedID(9, 8), F.dropout, lambda h: F.gaussian(h, h), L.Linear(8, 12), F.tanh
    model = dynchain.Sequential(*layers).to_device(place.device)
    optimizer, words = dynchain.optimizers.Adam().setup(model), place.send(numpy.arange(300, dtype="int32") % 9)
    with from_cold(), launched() as kernels, as_in_a_graph(tunes=True), dynchain.using_config("use_cudnn", "never"):
        optimizer.update(lambda: F.softmax_cross_entropy(model(words), words))
    usual = set(head_start.usual_kernels())
    assert not [kernel._name for kernel in usual - kernels]
    assert [kernel._name for kernel in kernels - usual] == ["embedding_row_kernel"]


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("place", KERNEL_PLACES[:2], indirect=True)
def test_the_head_start_follows_autocast(place, half, mocker):
    model = dynchain.Sequential(L.Linear(8, 16), F.dropout).to_device(place.device)
    x, t = place.send(numpy.ones((300, 8), "f")), place.send(numpy.zeros(300, "int32"))
    mocker.patch.multiple(head_start, _ENOUGH_CORES=1, _begin_on=head_start._begin_on.__wrapped__)
    started = mocker.patch.object(Kernel, "start_building", autospec=True)

    def step(x, t):
        with dynchain.autocast(half):
            F.softmax_cross_entropy(model(x), t).backward()

    with from_cold(), launched() as kernels:
        dynchain.compile(step)(x, t)
    ahead = {call.args[0] for call in started.call_args_list}
    assert set(head_start.kernels_for(as_dtype(half))) <= kernels & ahead


@pytest.mark.parametrize("name", ["NStepLSTM", "NStepGRU"])
def test_a_first_call_starts_on_the_kernels_of_a_recurrent_layer(place, name, mocker):
    link = getattr(L, name)(1, 8, 8, 0).to_device(place.device)
    xs, started = [place.send(numpy.ones((2, 8), "f"))], mocker.patch.object(Kernel, "start_building", autospec=True)

    def steps_launched():
        with launched() as kernels:
            F.sum(link(*[None] * link.n_cells, xs)[-1][0]).backward()
        return {kernel for kernel in kernels if kernel._name.endswith("_steps")}

    with dynchain.using_config("use_cudnn", "never"), dynchain.using_config("allow_tf32", True):
        with as_in_a_graph(tunes=True):
            assert not steps_launched()
        needed = steps_launched()
    assert len(needed) == 2 and needed <= {call.args[0] for call in started.call_args_list}
