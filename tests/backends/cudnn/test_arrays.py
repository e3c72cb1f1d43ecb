"""Every array-level function on a GPU, against PyTorch in float64 on the CPU."""

import concurrent.futures
import itertools
from unittest import mock

import numpy
import pytest

from dynchain.backends import array_ops, cudnn
from dynchain.backends.cuda.ops.convolution import folding
from dynchain.backends.cuda.runtime import tuning
from dynchain.backends.cudnn import _convolution, _dropout, _patches, libcudnn
from dynchain.backends.layout import is_channels_last
from dynchain.backends.specs.layers import ConvolutionSpec, RNNSpec
from dynchain.configuration import using_config
from dynchain.utils._dtypes import accumulator, as_dtype
from dynchain.utils._geometry import Window, get_conv_outsize

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]
cupy = pytest.importorskip("cupy")
torch = pytest.importorskip("torch")
functional = torch.nn.functional

TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)
each_layout = pytest.mark.parametrize("layout", ["c", "last", "strided", "misaligned"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def upload(values, dtype, layout="c"):
    values = numpy.asarray(values).astype(as_dtype(dtype))
    if layout == "last" and values.ndim > 2:
        return cupy.moveaxis(cupy.asarray(numpy.moveaxis(values, 1, -1).copy()), -1, 1)
    if layout == "strided":
        return cupy.asarray(values[..., ::-1].repeat(2, -1))[..., ::-2]
    if layout == "misaligned":
        return cupy.asarray(numpy.concatenate([values.ravel()[:1], values.ravel()]))[1:].reshape(values.shape)
    return cupy.asarray(values.copy())


def download(array):
    return array.get().astype(float)


def pair(shape, dtype, layout="c", scale=1.0, offset=0.0):
    """The same random values on the GPU and as a float64 tensor."""
    values = (torch.randn(tuple(shape), dtype=torch.float64).numpy() * scale + offset).astype(as_dtype(dtype))
    return upload(values, dtype, layout), torch.tensor(values.astype(float), requires_grad=True)


def check(actuals, references, dtype, slack=1):
    for index, (actual, reference) in enumerate(zip(actuals, references, strict=True)):
        expected = reference.detach().numpy()
        assert actual.shape == expected.shape
        error = numpy.abs(download(actual) - expected).max() / max(numpy.abs(expected).max(), 1e-3)
        assert error <= slack * TOLERANCES[dtype], f"result {index}"


def window(size, k, s, p, d=1, cover_all=False):
    out = tuple(get_conv_outsize(n, k, s, p, cover_all, d) for n in size)
    return Window(size, out, *((n,) * len(size) for n in (k, s, p, d)))


def convolve(x, W, gy, spec):
    y, gx = cudnn.convolution_forward(x, W, spec), cudnn.convolution_backward_data(W, gy, spec)
    return y, gx, cudnn.convolution_backward_filter(x, gy, spec)


def convolution_case(dtype, layout, size, channels, k, s, p, d, groups, tensor_core=False):
    spec = ConvolutionSpec(window(size, k, s, p, d), groups, tensor_core)
    x, tx = pair((3, channels[0], *size), dtype, layout)
    W, tW = pair((channels[1], channels[0] // groups, *spec.window.ksize), dtype, layout)
    ty = getattr(functional, f"conv{len(size)}d")(tx, tW, None, s, p, d, groups)
    gy, tgy = pair(ty.shape, dtype, layout)
    assert cudnn.convolution_declines(x, W, spec) is None
    return (x, W, gy, spec), (ty, *torch.autograd.grad(ty, (tx, tW), tgy))


# size, channels, window, stride, pad, dilation, groups
GEOMETRIES = [
    ((11,), (3, 4), 3, 2, 1, 1, 1),
    ((9, 8), (3, 5), 3, 2, 1, 1, 1),
    ((14, 14), (32, 64), 3, 1, 1, 1, 1),
    ((9, 8), (4, 6), 3, 1, 2, 2, 2),
    ((9, 8), (8, 8), 3, 2, 2, 2, 8),
    ((3, 3), (1, 1), 3, 1, 2, 2, 1),
    ((1, 1), (8, 3), 1, 3, 2, 1, 1),
    ((6, 5, 7), (4, 6), 2, 2, 1, 2, 2),
]


@each_dtype
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize(
    ("layout", "deterministic"), [("c", 0), ("c", 1), ("last", 0), ("last", 1), ("strided", 0), ("misaligned", 0)]
)
def test_convolution(dtype, geometry, layout, deterministic):
    arguments, expected = convolution_case(dtype, layout, *geometry, tensor_core=dtype.endswith("16"))
    with using_config("cudnn_deterministic", bool(deterministic)):
        y, gx, gW = results = convolve(*arguments)
        again = convolve(*arguments)
    check(results, expected, dtype)
    assert gW.flags.c_contiguous
    if deterministic:
        assert all(a.get().tobytes() == b.get().tobytes() for a, b in zip(results, again))
    if dtype.endswith("16") and geometry == GEOMETRIES[2]:
        assert is_channels_last(y) and is_channels_last(gx)


@each_dtype
@pytest.mark.parametrize("autotune", [False, True])
@pytest.mark.parametrize("geometry", GEOMETRIES[1:4], ids=str)
def test_convolution_without_tensor_cores(dtype, autotune, geometry):
    arguments, expected = convolution_case(dtype, "c", *geometry)
    with using_config("autotune", autotune):
        check(convolve(*arguments), expected, dtype, slack=3 if autotune else 1)  # Winograd may win.


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_convolutions_of_different_dtypes_on_the_same_addresses(half):
    """Each takes three of the pool's smallest blocks: copies of x and W, and y."""
    pool = cupy.cuda.MemoryPool()
    for dtype, geometry in [("float64", GEOMETRIES[5]), (half, GEOMETRIES[0])] * 2:
        (x, W, _, spec), expected = convolution_case(dtype, "misaligned", *geometry, tensor_core=dtype == half)
        with cupy.cuda.using_allocator(pool.malloc):
            y = cudnn.convolution_forward(x, W, spec)
        check([y], expected[:1], dtype)
        del y


@pytest.mark.parametrize(("deterministic", "searches"), [(False, 1), (True, 0)])
def test_entry_points(deterministic, searches):
    arguments, _ = convolution_case("float32", "c", *GEOMETRIES[1])
    _convolution._cached_plan.cache_clear()
    with (
        using_config("cudnn_deterministic", deterministic),
        mock.patch.object(libcudnn, "convolutionBackwardData_v3", wraps=libcudnn.convolutionBackwardData_v3) as entry,
        mock.patch.object(
            libcudnn, "getConvolutionBackwardFilterAlgorithm", wraps=libcudnn.getConvolutionBackwardFilterAlgorithm
        ) as search,
    ):
        convolve(*arguments)
        convolve(*arguments)
    assert (entry.call_count, search.call_count) == (2, searches)


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "geometry",
    [
        ((20, 23), (3, 16), 7, 2, 3, 1, 1),
        ((30, 31), (4, 5), 11, 3, 2, 2, 1),
        ((20, 23), (3, 16), 3, 2, 1, 1, 1),
        ((9, 12), (1, 7), 3, 1, 2, 2, 1),
    ],
    ids=str,
)
def test_filters_on_few_channels(dtype, geometry, layout, mocker):
    mocker.patch.dict(folding._MIN_WINDOWS, {False: 0})
    arguments, expected = convolution_case(dtype, layout, *geometry, tensor_core=True)
    assert folding.folded_spec(arguments[0], arguments[3])
    check(convolve(*arguments), expected, dtype)


@each_layout
@pytest.mark.parametrize("geometry", [((18, 16), (3, 5), 4), ((50,), (1, 8), 16), ((4, 6, 5), (3, 8), 2)], ids=str)
def test_windows_that_tile_the_image(geometry, layout, mocker):
    mocker.patch.dict(_patches._LEAST_CELLS, {False: 0})
    arguments, expected = convolution_case("bfloat16", layout, *geometry, geometry[2], 0, 1, 1, tensor_core=True)
    x, W, gy, spec = arguments
    assert _patches.pointwise_spec(x, spec)
    check(convolve(*arguments), expected, "bfloat16")
    cudnn.convolution_backward_filter(x, gy, spec, out=(gW := cupy.empty(W.shape, "f")))
    check([array_ops.cast(gW, x.dtype)], expected[2:], "bfloat16")


@each_dtype
@pytest.mark.parametrize("direction", ["Forward", "BackwardData", "BackwardFilter"])
def test_an_ordinary_convolution_gets_an_engine(dtype, direction):
    (x, W, gy, spec), _ = convolution_case(dtype, "c", *GEOMETRIES[2], tensor_core=dtype.endswith("16"))
    plan = _convolution._plan(direction, gy if direction == "BackwardData" else x, W.shape, spec)
    assert isinstance(plan.method, _convolution.Engine)


def test_tuning_is_remembered_on_disk(monkeypatch, tmp_path):
    def timed_candidates():
        _convolution._cached_plan.cache_clear()
        tuning._remembered.cache_clear()
        with (
            using_config("autotune", True),
            mock.patch.object(tuning, "_milliseconds", wraps=tuning._milliseconds) as time,
        ):
            check(convolve(*arguments), expected, "float16")
        return time.call_count

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    arguments, expected = convolution_case("float16", "c", *GEOMETRIES[2], tensor_core=True)
    assert timed_candidates() > 3
    assert timed_candidates() == 0
    (tmp_path / "dynchain" / "plans.txt").write_bytes(b"\xff 1\nx\n" * 9)
    assert timed_candidates() > 3


def test_convolution_falls_back_when_memory_is_short(monkeypatch):
    def only_empty(size, scratch=_convolution.scratch):
        if size:
            raise MemoryError
        return scratch(0)

    (x, W, _, spec), expected = convolution_case("float32", "c", *GEOMETRIES[2])
    monkeypatch.setattr(_convolution, "scratch", only_empty)
    check([cudnn.convolution_forward(x, W, spec)], expected[:1], "float32")
    _convolution._cached_plan.cache_clear()


@each_dtype
@each_layout
@pytest.mark.parametrize("size", [(8, 7), (6, 5, 8)], ids=str)
@pytest.mark.parametrize(
    ("mode", "cover_all"), [("max", 0), ("max", 1), ("average_inc_pad", 0), ("average_exc_pad", 0)]
)
def test_pooling(dtype, layout, size, mode, cover_all):
    geometry = window(size, 3, 2, 1, cover_all=cover_all)
    x, tx = pair((2, 4, *size), dtype, layout)
    if mode == "max":
        ty = getattr(functional, f"max_pool{len(size)}d")(tx, 3, 2, 1, ceil_mode=bool(cover_all))
    else:
        ty = getattr(functional, f"avg_pool{len(size)}d")(tx, 3, 2, 1, count_include_pad=mode == "average_inc_pad")
    gy, tgy = pair(ty.shape, dtype, layout)
    assert cudnn.pooling_declines(x, geometry, mode) is None
    y, saved = cudnn.pooling_forward(x, geometry, mode)
    gx = cudnn.pooling_backward(x, y, saved, gy, geometry, mode)
    check((y, gx), (ty, *torch.autograd.grad(ty, tx, tgy)), dtype)
    assert is_channels_last(y) == (layout == "last")


@each_dtype
@each_layout
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("log", [False, True])
def test_softmax(dtype, layout, axis, log):
    (x, tx), (gy, tgy) = pair((3, 5, 4, 70), dtype, layout, offset=100), pair((3, 5, 4, 70), dtype)
    ty = tx.log_softmax(axis) if log else tx.softmax(axis)
    y = cudnn.softmax_forward(x, axis, log)
    check((y, cudnn.softmax_backward(y, gy, axis, log)), (ty, *torch.autograd.grad(ty, tx, tgy)), dtype)


@each_dtype
@each_layout
@pytest.mark.parametrize("mode", ["relu", "sigmoid", "tanh", "clipped_relu"])
def test_activation(dtype, layout, mode):
    (x, tx), (gy, tgy) = pair((3, 5, 7), dtype, layout), pair((3, 5, 7), dtype)
    ty = functional.hardtanh(tx, 0, 0.75) if mode == "clipped_relu" else getattr(torch, mode)(tx)
    y = cudnn.activation_forward(x, mode, 0.75)
    gx = cudnn.activation_backward(x if mode == "clipped_relu" else None, y, gy, mode, 0.75)
    check((y, gx), (ty, *torch.autograd.grad(ty, tx, tgy)), dtype)


@each_dtype
@each_layout
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 5), 1), ((4, 8, 5, 6), 1), ((1, 3, 5, 2, 3), 1), ((4, 5, 8), 2), ((5, 7), 0)], ids=str
)
def test_batch_normalization(dtype, layout, wide, shape, axis):
    kept = accumulator(as_dtype(dtype)).name if wide else dtype
    (x, tx), (gy, tgy) = pair(shape, dtype, layout, offset=1), pair(shape, dtype)
    vectors = [pair((shape[axis],), kept, layout, 0.1, 1) for _ in range(4)]
    (gamma, tgamma), (beta, tbeta), (mean, tmean), (var, tvar) = vectors
    tmean, tvar = tmean.detach(), tvar.detach()

    def reference(train):
        return functional.batch_norm(tx.movedim(axis, 1), tmean, tvar, tgamma, tbeta, train, 0.1, 2e-5).movedim(1, axis)

    check(
        [cudnn.batch_normalization_forward_inference(x, gamma, beta, mean, var, 2e-5, axis)], [reference(False)], dtype
    )
    y, *statistics = cudnn.batch_normalization_forward_training(x, gamma, beta, mean, var, 2e-5, 0.9, axis)
    gradients = cudnn.batch_normalization_backward(x, gamma, gy, *statistics, 2e-5, axis)
    ty = reference(True)
    check((y, mean, var, *gradients), (ty, tmean, tvar, *torch.autograd.grad(ty, (tx, tgamma, tbeta), tgy)), dtype)
    assert gradients[1].dtype == gamma.dtype


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@each_layout
def test_dropout(dtype, layout):
    ones = numpy.ones((10, 20, 101))
    states = cudnn.get_cudnn_dropout_states()
    y, reserve = states.forward(upload(ones, dtype, layout), 0.75)
    assert set(download(y).ravel()) == {0, 4}
    assert download(y).mean() == pytest.approx(1, abs=0.06)
    assert (download(states.forward(upload(ones, dtype, layout), 0.75)[0]) != download(y)).any()
    assert (download(states.backward(upload(ones, dtype), 0.75, reserve)) == download(y)).all()


def test_dropout_follows_the_seed(monkeypatch):
    def mask(*seed):
        monkeypatch.setattr(_dropout, "current_seed", lambda: seed)
        return download(cudnn.get_cudnn_dropout_states().forward(upload(numpy.ones(500), "float32"), 0.5)[0]).tolist()

    first = mask(-1, 7)
    assert mask(-1, 7) != first
    assert mask(-2, 7) == first
    assert mask(-3, 8) != first


def rnn_case(dtype, mode, directions, batch_sizes, dropout=0.0):
    spec = RNNSpec(mode, 2, directions, 8, dropout, batch_sizes, dtype.endswith("16"))
    widths = [5] * directions + [8 * directions] * directions
    # Each ReLU is firmly on or off: one that rounding moves across 0 changes its gradient wholly.
    scale, offset = (0.02, numpy.tile([1, 1, -1, 1], 2)) if mode == "relu" else (0.3, 0)
    ws = [pair((8, n), dtype, scale=scale) for width in widths for n in [width] * spec.gates + [8] * spec.gates]
    bs = [pair((8,), dtype, scale=scale, offset=offset) for _ in ws]
    state = (2 * directions, batch_sizes[0], 8)
    x, hx = pair((sum(batch_sizes), 5), dtype, "strided"), pair(state, dtype)
    cx = pair(state, dtype) if mode == "lstm" else (None, None)
    return spec, *zip(x, hx, cx, map(list, zip(*ws)), map(list, zip(*bs)))


def rnn_reference(spec, x, hx, cx, ws, bs):
    joined = [[torch.cat(ps[i : i + spec.gates]) for i in range(0, len(ps), spec.gates)] for ps in (ws, bs)]
    parameters = [p for i in range(0, len(joined[0]), 2) for ps in joined for p in ps[i : i + 2]]
    run = getattr(torch, spec.mode if spec.gates > 1 else f"rnn_{spec.mode}")
    state = hx if cx is None else (hx, cx)
    return run(x, torch.tensor(spec.batch_sizes), state, parameters, True, spec.layers, 0.0, True, spec.directions == 2)


def present(values):
    return [value for value in values if value is not None]


@pytest.fixture
def dirty_memory():
    """Every new allocation is filled with NaN."""
    pool = cupy.cuda.MemoryPool()

    def allocate(size):
        memory = pool.malloc(size)
        memory.memset_async(0xFF, size)
        return memory

    with cupy.cuda.using_allocator(allocate):
        yield


def test_a_recurring_rnn_call_uses_its_present_values():
    spec, inputs, tensors = rnn_case("float32", "lstm", 1, (4, 2, 2, 1))
    for step in range(60):
        if step % 20 == 0:  # The next arrays get new allocations, perhaps at the old addresses.
            cupy.get_default_memory_pool().free_all_blocks()
        inputs[0][...] *= -0.9
        tensors[0].data *= -0.9
        check(cudnn.rnn_forward_inference(*inputs, spec), rnn_reference(spec, *tensors), "float32", 2)


@each_dtype
@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("mode", ["relu", "tanh", "gru", "lstm"])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("batch_sizes", [(3, 3, 3), (4, 2, 2, 1), (2,) + (1,) * 11], ids=str)
def test_rnn(dtype, mode, directions, batch_sizes):
    spec, inputs, tensors = rnn_case(dtype, mode, directions, batch_sizes)
    expected = rnn_reference(spec, *tensors)
    check(present(cudnn.rnn_forward_inference(*inputs, spec)), expected, dtype, 2)
    *outputs, saved = cudnn.rnn_forward_training(*inputs, spec)
    check(present(outputs), expected, dtype, 2)
    leaves = [*present(tensors[:3]), *tensors[3], *tensors[4]]
    for used in (range(len(expected)), [1]):
        seeds = {i: pair(expected[i].shape, dtype) for i in used}
        *gradients, after = cudnn.rnn_backward_data(saved, *(seeds.get(i, [None])[0] for i in range(3)), spec)
        parameters = list(itertools.chain(*cudnn.rnn_backward_weights(after, spec)))
        wanted = torch.autograd.grad([expected[i] for i in used], leaves, [seeds[i][1] for i in used], True)
        flat = numpy.concatenate([download(g).ravel() for g in present(gradients) + parameters])
        check([cupy.asarray(flat)], [torch.cat([g.ravel() for g in wanted])], dtype, 2)


def test_rnn_dropout_gradient(monkeypatch):
    spec, (x, *rest), _ = rnn_case("float64", "lstm", 2, (3, 2, 1), dropout=0.5)
    generations = itertools.count(-100)
    monkeypatch.setattr(_dropout, "current_seed", lambda: (next(generations), 5))
    y, _, _, saved = cudnn.rnn_forward_training(x, *rest, spec)
    assert (download(y) != download(cudnn.rnn_forward_inference(x, *rest, spec)[0])).any()
    gx = cudnn.rnn_backward_data(saved, cupy.ones_like(y), None, None, spec)[0]
    high, low = (download(cudnn.rnn_forward_training(x + step, *rest, spec)[0]).sum() for step in (1e-5, -1e-5))
    assert download(gx).sum() == pytest.approx((high - low) / 2e-5, rel=1e-6)


def attend(q, k, v, bias, gy, causal=False, ratio=0.0, key=None):
    assert cudnn.attention_declines(q, k, v, bias, causal, ratio) is None
    y, stats = cudnn.attention_forward(q, k, v, bias, 0.2, causal, ratio, key)
    return y, *cudnn.attention_backward(q, k, v, bias, y, stats, gy, 0.2, causal, ratio, key)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("lengths", "kv_heads", "bias_shape", "causal", "layout", "deterministic"),
    [
        ((37, 37), 4, None, False, "strided", False),
        ((20, 45), 2, None, True, "misaligned", False),
        ((45, 20), 4, None, True, "c", True),
        ((1, 19), 4, None, False, "c", False),
        ((24, 40), 4, (2, 1), False, "c", False),
        ((21, 35), 4, (1, 4), True, "c", False),
    ],
    ids=str,
)
def test_attention(dtype, lengths, kv_heads, bias_shape, causal, layout, deterministic):
    (q, tq), (gy, tgy) = (pair((2, 4, lengths[0], 32), dtype, layout) for _ in range(2))
    (k, tk), (v, tv) = (pair((2, kv_heads, lengths[1], 32), dtype, layout) for _ in range(2))
    bias, tbias = pair(bias_shape + lengths, dtype) if bias_shape else (None, 0)
    scores = 0.2 * tq @ tk.repeat_interleave(4 // kv_heads, 1).mT + tbias
    if causal:
        scores = scores.masked_fill(torch.ones(lengths).triu(1) > 0, -torch.inf)
    ty = scores.softmax(-1) @ tv.repeat_interleave(4 // kv_heads, 1)
    with using_config("cudnn_deterministic", deterministic):
        check(attend(q, k, v, bias, gy, causal), (ty, *torch.autograd.grad(ty, (tq, tk, tv), tgy)), dtype)


def test_attention_dropout_on_a_fused_projection():
    fused = pair((2, 32, 3, 4, 32), "float16", scale=0.5)[0]
    fused[:, :, 2] = cupy.eye(32)[:, None]  # With this v, y holds the weights after dropout.
    q, k, v = (fused[:, :, i].transpose(0, 2, 1, 3) for i in range(3))
    gy = pair(q.shape, "float16")[0]
    y, _, _, gv = map(download, attend(q, k, v, None, gy, ratio=0.25, key=cupy.array([3, 0])))
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    numpy.testing.assert_allclose(gv, y.swapaxes(2, 3) @ download(gy), atol=3e-3)
    assert ((download(attend(q, k, v, None, gy, ratio=0.25, key=cupy.array([3, 1]))[0]) == 0) != (y == 0)).any()


def step_of(family):
    """An input, and a function that runs one family forward and backward on it."""
    x = pair((2, 8, 16, 16), "float16")[0]
    W, vector, pool = pair((8, 8, 3, 3), "float16")[0], pair((8,), "float32")[0], window((16, 16), 2, 2, 0)
    spec, (sequence, *rest), _ = rnn_case("float32", "lstm", 2, (4, 2, 2, 1))

    def normalize():
        y, *statistics = cudnn.batch_normalization_forward_training(x, vector, vector, None, None, 1e-5, 0.9)
        return y, *cudnn.batch_normalization_backward(x, vector, y, *statistics, 1e-5)

    def pooling():
        y, saved = cudnn.pooling_forward(x, pool, "max")
        return y, cudnn.pooling_backward(x, y, saved, y, pool, "max")

    def recur():
        y, _, _, saved = cudnn.rnn_forward_training(sequence, *rest, spec)
        gx, _, _, saved = cudnn.rnn_backward_data(saved, y, None, None, spec)
        return y, gx, *cudnn.rnn_backward_weights(saved, spec)[0]

    return {
        "convolution": (x, lambda: convolve(x, W, x, ConvolutionSpec(window((16, 16), 3, 1, 1), 1, True))),
        "normalization": (x, normalize),
        "pooling": (x, pooling),
        "softmax": (x, lambda: [cudnn.activation_forward(cudnn.softmax_forward(x, 1, False), "tanh")]),
        "rnn": (sequence, recur),
        "attention": (x, lambda: attend(x, x, x, None, x, True)),
    }[family]


@pytest.mark.parametrize("family", ["convolution", "normalization", "pooling", "softmax", "rnn", "attention"])
def test_stream_capture_and_thread(family):
    x, step = step_of(family)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                replayed = step()
            finally:
                graph = stream.end_capture()
        x *= -0.5
        graph.launch()
        stream.synchronize()
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        eager = threads.submit(lambda: [torch.tensor(download(result)) for result in step()]).result()
    check(replayed, eager, x.dtype.name)


def test_replayed_dropout_draws_new_masks():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, states = cupy.ones(500, "float32"), cudnn.get_cudnn_dropout_states()
        states.forward(x, 0.5)
        stream.begin_capture()
        y, _reserve = states.forward(x, 0.5)
        graph = stream.end_capture()
        masks = []
        for _ in range(2):
            graph.launch()
            masks.append(download(y).tolist())
    assert masks[0] != masks[1]
