"""Spelled-out norms and softmax through each kind of generated kernel, against float64 on NumPy."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen import tiling
from dynchain.backends.cuda.codegen.fused import generate
from dynchain.backends.ir.program import Group
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ops import scatter
from dynchain.compiler.executable import Executable
from tests.operations.harness import TOLERANCE, assert_close, channels_last, contiguous
from tests.places import KERNEL_PLACES


def residual(x, gamma, beta, other):
    return F.relu(F.batch_normalization(x, gamma, beta) + other)


def in_groups(x, gamma, beta, other):
    return F.gelu(F.group_normalization(x, 4, gamma, beta)) * other


def by_rows(x, gamma, beta, other):
    return F.layer_normalization(x + other, gamma, beta)


def modulated(x, gamma, beta, other):
    return F.rms_normalization(x, gamma) * (1 + other[:, :1]) + beta


def softmax(x, gamma, beta, other):
    return F.softmax(x + other, -1) * gamma + beta


def transposed(x, gamma, beta, other):
    return F.tanh(F.swapaxes(x, 0, 1).reshape(x.shape) * other) * gamma + beta


def rotated_in_pairs(x, gamma, beta, other):
    h = F.rms_normalization(x, gamma) + beta
    even, odd, angle = h[..., ::2], h[..., 1::2], other[..., ::2] + other[..., 1::2]
    return F.stack([even * F.cos(angle) - odd * F.sin(angle), even * F.sin(angle) + odd], -1).reshape(x.shape)


def gated(x, gamma, beta, other):
    return F.tile(F.lstm(other[:, : x.shape[1] // 4], x)[1], 4) * gamma + beta


CASES = [
    (residual, (9, 24, 23, 11), channels_last, "float32"),
    (residual, (9, 8, 23, 47), contiguous, "float32"),
    (residual, (4, 8, 2, 4), contiguous, "float64"),
    (in_groups, (3, 24, 29, 31), channels_last, "float32"),
    (in_groups, (4, 8, 2, 4), contiguous, "float16"),
    (by_rows, (301, 200), contiguous, "float32"),
    (by_rows, (5, 3001), contiguous, "float32"),
    (by_rows, (2, 40000), contiguous, "float64"),
    (modulated, (3, 70, 96), contiguous, "float32"),
    (softmax, (77, 1024), contiguous, "bfloat16"),
    (transposed, (72, 136), contiguous, "float32"),
    (rotated_in_pairs, (3, 37, 48), contiguous, "float32"),
    (rotated_in_pairs, (50, 20), contiguous, "bfloat16"),
    (gated, (37, 96), contiguous, "float32"),
    (gated, (9, 64), contiguous, "float16"),
]


def with_gradients(function, arrays, gy):
    xs = list(map(dynchain.Variable, arrays))
    y = function(*xs)
    return [x.array for x in (y, *dynchain.grad([y], xs, [gy]))]


def replayed(at, work):
    executable = Executable(keeps_bits=False)
    with executable.recording():
        executable.keep(work())
    results = executable.build()
    executable.launch()
    return list(map(at.fetch, results)), executable.emitted.program


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize(
    ("function", "shape", "layout", "dtype", "varying"),
    [(*case, None) for case in CASES]
    + [(*CASES[i], "small") for i in (0, 3, 5, 9, 10)]
    + [(*CASES[i], "large") for i in (0, 1, 5, 10, 11)]
    + [(softmax, (3, 8190), contiguous, "float32", "small"), (residual, (700, 3), contiguous, "float32", "small")],
)
def test_against_float64(at, function, shape, layout, dtype, varying, monkeypatch):
    monkeypatch.setattr(scope, "shapes_vary", bool(varying))
    monkeypatch.setattr(tiling, "_SMALL", 0 if varying == "large" else tiling._SMALL)
    rng, length = numpy.random.RandomState(0), shape[1 if len(shape) == 4 else -1]
    arrays = [F.cast(rng.randn(*each), dtype).array for each in (shape, (length,), (length,), shape, shape)]
    expected = with_gradients(function, [x.astype(float) for x in arrays[:4]], arrays[4].astype(float))
    with at.active():
        *inputs, gy = (layout(at.send(x)) for x in arrays)
        actual, _ = replayed(at, lambda: with_gradients(function, inputs, gy))
    assert_close(actual, expected, max(TOLERANCE[dtype], 2e-5 * (dtype == "float32")), "result")


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize("trouble", ["offset", "outlier"])
def test_statistics_keep_their_digits(at, trouble):
    x = numpy.random.RandomState(0).randn(3000, 8).astype("f")
    if trouble == "offset":
        x += 1e4
    else:
        x[int(0.519 * len(x))] = 1e3
    ones = numpy.ones(8, "f")
    expected = F.batch_normalization(x.astype(float), ones.astype(float), ones.astype(float)).array
    with at.active():
        x, ones = at.send(x), at.send(ones)
        actual, _ = replayed(at, lambda: [F.batch_normalization(x, ones, ones).array])
    assert_close(actual, [expected], 2e-6, "result")


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
def test_a_maximum_is_found_again_in_another_kernel(at):
    """Its gradient goes to the cell that equals it, and that cell's value is computed anew there."""
    a, b, c = numpy.random.RandomState(0).randn(3, 2, 50000).astype("f")
    with at.active():
        a, b, c, gy = at.send((a, b, c, numpy.ones(2, "f")))
        (_, gradient), _ = replayed(at, lambda: with_gradients(lambda c: F.max(F.identity(a) * b + c, 1), [c], gy))
    assert gradient.sum(1).tolist() == [1, 1]


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
def test_a_small_classifiers_last_layer_needs_no_product_on_other_cards(at, mocker):
    mocker.patch("dynchain.backends.cuda.runtime.hopper.is_present", return_value=False)

    def layer(x, W, b):
        return F.linear(F.relu(x), W, b)

    rng = numpy.random.RandomState(0)
    *arrays, gy = (rng.randn(*shape) for shape in [(50, 200), (10, 200), (10,), (50, 10)])
    expected = with_gradients(layer, arrays, gy)
    with at.active():
        *inputs, gy = (at.send(x.astype("f")) for x in (*arrays, gy))
        actual, program = replayed(at, lambda: with_gradients(layer, inputs, gy))
    assert_close(actual, expected, 2e-5, "result")
    assert "matmul" not in str(program)


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_messages_along_sorted_edges(at, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "_SMALL", 0)
    rng = numpy.random.RandomState(0)
    senders, receivers = rng.randint(-40, 40, (2, 203)).astype(dtype)
    receivers.sort()
    arrays = [rng.randn(*shape).astype("f") for shape in ((40, 2, 32), (203, 2, 1), (40, 2, 32), (40, 2, 32))]

    def passed(senders, receivers):
        return lambda h, weights, x: F.tanh(F.scatter_add(x, receivers, h[senders] * weights))

    expected = with_gradients(
        passed(senders, receivers), [x.astype(float) for x in arrays[:3]], arrays[3].astype(float)
    )
    with at.active():
        *inputs, gy, senders, receivers = map(at.send, (*arrays, senders, receivers))
        actual, program = replayed(at, lambda: with_gradients(passed(senders, receivers), inputs, gy))
    assert_close(actual, expected, 2e-5, "result")
    assert any(each.tiling.in_runs for each in program.instructions if type(each) is Group)


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
def test_pairs_summed_by_either_member(at, monkeypatch):
    """Neighbours that have one index for the one scatter go to different cells of its row."""
    monkeypatch.setattr(tiling, "_SMALL", 0)
    x, groups = numpy.random.RandomState(0).randn(9, 9, 32).astype("f"), numpy.arange(9, dtype="i") // 4

    def work(x, groups):
        y = array_ops.multiply(x, 2)
        return [scatter.add_rows(y, groups, 3, "add", axis=axis) for axis in (0, 1)]

    members = numpy.eye(3)[groups]
    expected = [numpy.einsum(each, 2 * x, members) for each in ("ijc,ig->gjc", "ijc,jg->igc")]
    with at.active():
        arrays = at.send(x), at.send(groups)
        actual, program = replayed(at, lambda: work(*arrays))
    assert_close(actual, expected, 2e-5, "result")
    assert any(each.tiling.in_runs for each in program.instructions if type(each) is Group)


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize("is_kept", [False, True], ids=["over its operand", "beside its operand"])
def test_a_factor_of_one_is_stored_unless_it_is_there_already(at, is_kept, mocker):
    mocker.patch("dynchain.backends.cuda.runtime.hopper.is_present", return_value=False)  # So it is no epilogue.
    a, b = numpy.random.RandomState(0).randint(-3, 4, (2, 72, 72)).astype("f")
    with at.active():
        arrays, factor = (at.send(a), at.send(b)), at.send(numpy.ones((), "f"))
        with (executable := Executable(keeps_bits=False)).recording():
            product = array_ops.matmul(*arrays)
            executable.keep([array_ops.multiply(product, factor), product if is_kept else None])
            del product
        y, _ = executable.build()
        group, address = executable.emitted.program.instructions[-1], executable.emitted.address
        assert "!= 1 ||" in generate(group, group.tiling).source
        assert (address(group.reads[0]) != address(group.writes[0])) == is_kept
        for value in (1, 0.5, numpy.nan, 1):
            array_ops.fill(factor, value)
            executable.launch()
            numpy.testing.assert_array_equal(at.fetch(y), a @ b * value)
