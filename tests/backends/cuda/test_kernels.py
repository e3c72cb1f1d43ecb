"""The generated elementwise, multi-tensor, reduction, matrix and random routines, against NumPy in float64."""

import hypothesis.strategies as st
import numpy
import pytest
from hypothesis import given
from scipy import special, stats

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops, seeding
from dynchain.backends.array_ops import converted
from dynchain.backends.cpu.dropout import philox
from dynchain.backends.cuda.codegen import multi_tensor
from dynchain.backends.cuda.ops.convolution import folding
from dynchain.backends.cuda.runtime import blas, kernel
from dynchain.backends.cudnn import _patches
from dynchain.backends.formulas import formula
from dynchain.backends.ir.erf import normal_cdf
from dynchain.backends.ir.scalar import exp, sigmoid, where
from dynchain.backends.layout import is_channels_last
from dynchain.utils._dtypes import as_dtype, float32, float64
from dynchain.utils._geometry import Window
from tests.host.runner import KernelError, compile_with_nvrtc, kernels_on_host
from tests.operations.harness import TOLERANCE, assert_close, channels_last, contiguous, misaligned, with_gaps

DTYPES = ["float16", "bfloat16", "float32", "float64"]
LAYOUTS = st.sampled_from([contiguous, channels_last, misaligned, with_gaps])
SHAPES = st.lists(st.sampled_from([1, 2, 3, 8, 17]), max_size=4).map(tuple)


@formula
def blend(a, b, weight):
    return a * weight + b, where(a > b, a, 0)


def uniform(shape, dtype="float32"):
    return numpy.asarray(numpy.random.uniform(-1, 1, shape)).astype(as_dtype(dtype))


@given(shape=SHAPES, first=LAYOUTS, second=LAYOUTS, data=st.data())
def test_elementwise_on_any_strides(place, shape, first, second, data):
    narrow = [data.draw(st.sampled_from([1, n])) for n in shape[data.draw(st.integers(0, len(shape))) :]]
    a, b = uniform(shape), uniform(narrow)
    results = blend(first(place.send(a)), second(place.send(b)), 0.25)
    assert_close([place.fetch(y) for y in results], [a * 0.25 + b, a * (a > b)], 1e-6, "result")


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ends_in_part_of_a_vector(place, dtype):
    a, b = uniform(70003, dtype), uniform(70003, dtype)
    y = place.fetch(blend(place.send(a), place.send(b), 3)[0])
    assert y.dtype == a.dtype
    assert_close([y], [a.astype(float) * 3 + b.astype(float)], TOLERANCE[dtype], "result")


@pytest.mark.parametrize("shape", [(70, 64, 3, 3), (2, 3, 75, 75), (1, 130, 17, 17)], ids=str)
def test_tiled_changes_of_layout(place, shape):
    x = uniform(shape)
    last = converted(place.send(x), as_dtype("bfloat16"), (0, 2, 3, 1))
    back = converted(last, float32)
    assert is_channels_last(last) and back.flags.c_contiguous
    numpy.testing.assert_array_equal(place.fetch(back), x.astype(last.dtype).astype("f"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "exact"), [(exp, numpy.exp), (sigmoid, special.expit), (normal_cdf, special.ndtr)]
)
def test_half_precision_functions_of_every_value(place, dtype, function, exact):
    x = numpy.arange(1 << 16, dtype=numpy.uint16).view(as_dtype(dtype))
    with numpy.errstate(all="ignore"):
        y = place.fetch(formula(lambda x: function(x))(place.send(x))).astype(float)
        expected = exact(x.astype(float))
        expected = numpy.where(numpy.isinf(expected.astype(x.dtype)), numpy.inf, expected)
    half_a_step, smallest = (2.0**-11, 2.0**-24) if dtype == "float16" else (2.0**-8, 2.0**-125)
    numpy.testing.assert_allclose(y, expected, half_a_step + 2e-5, smallest)


@given(shape=SHAPES, layout=LAYOUTS, data=st.data())
def test_reshape_copies_only_where_numpy_does(shape, layout, data):
    x = layout(uniform(shape))
    target = tuple(data.draw(st.permutations([*shape[1:], *([2, 4] if shape[:1] == (8,) else shape[:1])])))
    assert array_ops._can_view(x.shape, x.strides, target) == numpy.shares_memory(x.reshape(target), x)


@pytest.mark.parametrize("flips", range(4))
def test_large_misaligned_products_are_padded(place, flips, mocker):
    mocker.patch.dict(blas._WORTH_PADDING, {False: (0, 192)})
    a, b, bias = uniform((197, 195), "float16"), uniform((195, 203), "float16"), uniform(203, "float16")
    left, right = (place.send(x.T.copy()).T if flips & bit else place.send(x) for bit, x in ((1, a), (2, b)))
    assert place.route == "numpy" or blas.padded_sizes(left, right)
    y = array_ops.matmul(left, right, place.send(bias))
    assert y.flags.c_contiguous
    assert_close([place.fetch(y)], [a.astype(float) @ b.astype(float) + bias], TOLERANCE["float16"], "result")


@pytest.mark.parametrize("size", [(9,), (9, 12), (4, 7, 6)])
def test_patches_keep_a_convolution(size):
    k = (2, 3, 2)[: len(size)]
    x, W, ones = uniform((2, 3, *size), "float64"), uniform((4, 3, *k), "float64"), (1,) * len(k)
    expected = F.convolution_nd(x, W, None, k).array
    window = Window(size, expected.shape[2:], k, k, (0,) * len(k), ones)
    pointwise = F.convolution_nd(_patches.patches_of(x, window), _patches.flattened(W))
    numpy.testing.assert_allclose(pointwise.array, expected, 1e-12, 1e-12)


@pytest.mark.host_kernels
@pytest.mark.parametrize(("ksize", "left"), [((4, 7), (4, 1)), ((3, 3), (1, 1)), ((2, 1), (1, 1))])
def test_folding_into_channels_keeps_a_convolution(ksize, left, mocker):
    mocker.patch.dict(folding._MIN_WINDOWS, {False: 0})
    x, W = uniform((2, 3, 9, 12), "float16"), uniform((4, 3, *ksize), "float16")
    expected = F.convolution_2d(x.astype(float), W.astype(float), None, (2, 3), (1, 3), dilate=2).array
    window = Window((9, 12), expected.shape[2:], ksize, (2, 3), (1, 3), (2, 2))
    with kernels_on_host():
        image, filters = folding.folded_image(x, window), folding.folded_filters(W)
    numpy.testing.assert_array_equal(folding.unfolded_filters(filters, 3, ksize), W)
    rest = folding.folded_spec(x, mocker.Mock(groups=1, window=window, _replace=lambda window: window))
    assert rest.ksize == left and rest.out_size == window.out_size
    folded = F.convolution_2d(
        image.astype(float), filters.astype(float), None, rest.stride, rest.pad, dilate=rest.dilate
    )
    numpy.testing.assert_allclose(folded.array, expected, 1e-12, 1e-12)


def test_float32_normal_distribution_function(place):
    x = numpy.append(numpy.linspace(-12.5, 6, 9001), [-numpy.inf, numpy.inf, numpy.nan, 1e30]).astype("f")
    y = place.fetch(formula(lambda x: normal_cdf(x))(place.send(x)))
    numpy.testing.assert_allclose(y, special.ndtr(x.astype(float)), 2e-5 if place.route == "numpy" else 1e-6)


@pytest.mark.host_kernels
def test_repair_of_channels_with_large_offsets():
    x = (uniform((50, 2, 7)) * [[1], [0.01]] + [[0], [255.3]]).astype("f")
    exact = x.astype(float) - x.mean((0, 2), float, keepdims=True)
    exact /= numpy.sqrt((exact * exact).mean((0, 2), keepdims=True) + 1e-5)
    y, ones, (means, inv_stds) = numpy.zeros_like(x), numpy.ones(2, "f"), numpy.float32([[0, 255.301], [1, 150]])
    with kernels_on_host():
        module = kernel.load("layers/channel_repair.cu", T=float32)
        module.repair(2, 64, x, ones, 0 * ones, y, means, inv_stds, None, 50, 7, 1e-5)
    assert_close([y], [exact * [[0], [1]]], 1e-6, "result")


@pytest.mark.host_kernels
@pytest.mark.parametrize(("dtype", "wide"), [("bfloat16", "f"), ("float64", "d")])
def test_repair_of_channels_whose_squares_overflow(dtype, wide):
    x, y = numpy.ones((2, 5, 2, 3), dtype := as_dtype(dtype))
    ones, means, inv_stds, running = numpy.array([[1, 1], [9, 9], [0, 200], [numpy.inf, 3]], wide)
    with kernels_on_host():
        module = kernel.load("layers/channel_repair.cu", T=dtype)
        module.repair(2, 64, x, ones, ones, y, means, inv_stds, running, 5, 3, 1e-5)
    assert numpy.isnan(y[:, 0].astype("d")).all() and (y[:, 1] == 1).all()
    numpy.testing.assert_equal([inv_stds, running], [[numpy.nan, 200], [numpy.nan, 3]])


def test_channels_last_survives(place):
    x, bias = channels_last(place.send(uniform((2, 8, 3, 3)))), place.send(uniform((8, 1, 1)))
    assert is_channels_last(array_ops.add(x, bias)) and is_channels_last(array_ops.cast(x, as_dtype("float16")))
    assert is_channels_last(array_ops.multiply(x[:, 2:6], 2.0))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("on_device", [False, True])
def test_update_many(place, dtype, on_device):
    sizes = [(0,), (), (5000,), (3, 7), *[(3,)] * 150]
    originals = [(uniform(size, dtype), uniform(size)) for size in sizes]
    groups = [[place.send(x.copy()) for x in pair] for pair in originals]
    groups[2][0], groups[3][1] = misaligned(groups[2][0]), channels_last(groups[3][1])
    originals.append((uniform(9000, dtype), uniform(9000)))
    groups.append([place.send(x.copy()) for x in originals[-1]])
    blend.update_many(groups, [place.send(numpy.array(0.5, "f")) if on_device else 0.5], (1, 0))
    for (a, b), group in zip(originals, groups):
        assert_close([place.fetch(x) for x in group], [a * (a > b), a.astype(float) / 2 + b], 1e-6, "array")


def test_views_of_one_array_are_updated_in_turn(place, mocker):
    """Within one launch they would race, which only a GPU would show."""
    parts, x, launches = [slice(0, 4), slice(4, 30), slice(6, 8), slice(20, 34), slice(34, 40)], uniform(40), []
    launch, memory = multi_tensor._launch, place.send(x.copy())
    mocker.patch.object(multi_tensor, "_launch", lambda *job: launches.append(len(job[1][0])) or launch(*job))
    formula(lambda x, step: x + step).update_many([(memory[part],) for part in parts], [1.0], (0,))
    for part in parts:
        x[part] += 1
    numpy.testing.assert_array_equal(place.fetch(memory), x)
    assert launches == [2] * (place.name != "numpy")


@given(shape=SHAPES, layout=LAYOUTS, kind=st.sampled_from(["sum", "max"]), data=st.data())
def test_reduce_over_any_axes(place, shape, layout, kind, data):
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    x = uniform(shape)
    y = place.fetch(array_ops.reduce(layout(place.send(x)), kind, axes))
    assert_close([y], [getattr(x.astype(float), kind)(axes)], 1e-5, kind)


@pytest.mark.parametrize("deterministic", [False, True], ids=["one pass", "two passes"])
@pytest.mark.parametrize("shape", [(1, 2500, 20), (2, 8200, 4)])
def test_sums_of_long_columns(place, shape, deterministic):
    x = uniform(shape)
    with dynchain.using_config("cudnn_deterministic", deterministic):
        y = array_ops.reduce(place.send(x), "sum", (1,))
    assert_close([place.fetch(y)], [x.astype(float).sum(1)], 1e-5, "sum")


@pytest.mark.parametrize(("shape", "axes"), [((140000,), (0,)), ((70000, 2), (0,)), ((9000, 2, 8), (0, 2))])
def test_half_precision_sums_do_not_overflow_on_the_way(place, shape, axes):
    x = place.send(numpy.full(shape, 3, "float16"))
    mean = array_ops.reduce(x, "sum", axes, scale=1 / numpy.prod([shape[axis] for axis in axes]))
    numpy.testing.assert_array_equal(place.fetch(mean), 3)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_extremes_pass_nan_on(place, kind):
    x = numpy.ones((5, 5), "f") + numpy.diag([numpy.nan, 0, numpy.nan, 0, numpy.nan]).astype("f")
    for axis in (0, 1):
        y = array_ops.reduce(place.send(x), kind, (axis,))
        numpy.testing.assert_array_equal(place.fetch(y), [numpy.nan, 1, numpy.nan, 1, numpy.nan])


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 3, 16, 40])] * 3),
    batch=st.sampled_from([(), (2,)]),
    first=LAYOUTS,
    second=LAYOUTS,
)
def test_matmul_with_bias_and_accumulation(place, dtype, sizes, batch, first, second):
    if place.name in ("host_kernels", "cudnn"):
        first = second = contiguous  # Strides matter to cuBLASLt alone, and once is enough.
    m, k, n = sizes
    a, b, bias, start = (uniform(shape, dtype) for shape in ((*batch, m, k), (k, n), (n,), (*batch, m, n)))
    product = a.astype(float) @ b.astype(float)
    sent = first(place.send(a)), second(place.send(b))
    results = [
        array_ops.matmul(*sent, place.send(bias)),
        array_ops.matmul(*sent, out=misaligned(place.send(start)), accumulate=True),
    ]
    expected = [product + bias.astype(float), product + start.astype(float)]
    assert_close([place.fetch(y) for y in results], expected, TOLERANCE[dtype], "product")
    assert_close([place.fetch(array_ops.matmul(*sent, dtype=float32))], [product], 1e-5, "float32 product")


@pytest.mark.gpu
def test_matmul_runs_on_cublaslt_and_float32_means_float32(mocker):
    from nvmath.bindings import cublasLt

    spy = mocker.spy(cublasLt, "matmul")
    a, b = uniform((512, 512)), uniform((512, 512))
    errors = []
    for allow in (False, True):
        with dynchain.using_config("allow_tf32", allow):
            y = array_ops.matmul(*dynchain.cuda.to_gpu((a, b))).get()
        errors.append(numpy.abs(y - a.astype(float) @ b).max())
    assert spy.call_count == 2 and errors[0] < 1e-4 < errors[1] < 1e-1


def test_philox_gives_the_published_answer():
    assert [hex(word) for word in philox(0, 0, 4)] == ["0x6627e8d5", "0xe169c58d", "0xbc57ac4c", "0x9b00dbd8"]


@pytest.mark.parametrize("dtype", [float32, float64])
def test_random_numbers(place, dtype):
    like = place.send(numpy.zeros(1))

    def draw():
        return [place.fetch(sample(like, (5001,), dtype)) for sample in (seeding.uniform, seeding.normal)]

    dynchain.seed(3)
    first, state, second = draw(), seeding.get_random_state(), draw()
    assert stats.kstest(first[0], "uniform").pvalue > 1e-3 and stats.kstest(first[1], "norm").pvalue > 1e-3
    assert abs(numpy.corrcoef(first[0], second[0])[0, 1]) < 0.06
    dynchain.seed(3)
    numpy.testing.assert_array_equal(draw(), first)
    dynchain.seed(4)
    seeding.set_random_state(state)
    numpy.testing.assert_array_equal(draw(), second)


def test_kernels_are_generated_once(place):
    x = place.send(uniform(64))
    blend(x, x, 1.0)
    before = kernel.generated.cache_info().misses
    blend(x[:48], x[:48], 2.0)
    assert kernel.generated.cache_info().misses == before


@pytest.mark.host_kernels
def test_a_kernel_is_built_without_the_others():
    module = kernel.Module("""
KERNEL __launch_bounds__(2 * (8 + 8)) good(float* x) { *x = 1; }
KERNEL __launch_bounds__(32) bad(
    float* x) { asm("no.such.instruction;"); }
""")
    compile_with_nvrtc(module.source_of("good"))
    with pytest.raises(KernelError):
        compile_with_nvrtc(module.source_of("bad"))
