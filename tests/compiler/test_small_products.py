"""Small products in our own kernel, against float64 formulas."""

import hypothesis
import numpy
import pytest
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen import small_product
from tests.compiler import test_epilogues
from tests.compiler.test_epilogues import PLACES, whole_numbers
from tests.functions.test_attention import uniform


def compiled(at, function, *arrays, tf32=True):
    with dynchain.using_config("allow_tf32", tf32):
        return test_epilogues.compiled(at, function, *arrays, template=small_product)


def assert_exact(at, dtype, rows, inner, columns, transa, transb, tf32=True):
    a, b = whole_numbers(rows, inner, dtype=dtype), whole_numbers(inner, columns, dtype=dtype)
    expected = (a.astype(float) @ b.astype(float)).astype(a.dtype).astype(float)
    stored = a.T.copy() if transa else a, b.T.copy() if transb else b
    (y,), count = compiled(at, lambda a, b: [F.relu(F.matmul(a, b, transa, transb))], *stored, tf32=tf32)
    assert count == 1
    numpy.testing.assert_array_equal(y, numpy.maximum(expected, 0))


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(
    "case",
    [
        ("float32", 36, 148, 40, False, True),
        ("float32", 68, 21, 36, True, False),
        ("float32", 68, 21, 36, True, True, False),
        ("bfloat16", 20, 40, 72, True, False),
        ("float16", 33, 35, 7, False, True),
    ],
)
def test_ragged_tiles(at, case):
    assert_exact(at, *case)


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("case", [("float32", 38, 70, 10, False, True), ("float16", 40, 40, 9, True, False)])
def test_low_tiles_fill_a_large_card(at, case, mocker):
    tiled = mocker.spy(small_product, "tiling_for")
    mocker.patch.object(small_product, "runtime", mocker.Mock(multiprocessors=lambda: 132))
    assert_exact(at, *case)
    assert tiled.spy_return.chunks == 3


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("case", [("float32", 7, 1100, 10), ("bfloat16", 6, 72, 16), ("float16", 5, 40, 13)])
def test_a_few_columns_take_two_rows_to_a_block(at, case, mocker):
    tiled = mocker.spy(small_product, "tiling_for")
    mocker.patch.object(small_product, "runtime", mocker.Mock(multiprocessors=lambda: 132))
    assert_exact(at, *case, False, True)
    assert tiled.spy_return.rows == 2


@pytest.mark.parametrize("at", PLACES[1:])
@hypothesis.given(
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    sizes=st.tuples(st.integers(5, 400), st.integers(5, 130), st.integers(5, 160)),
    unit=st.sampled_from([1, 2, 8]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_sizes_and_layouts(at, dtype, sizes, unit, flags):
    hypothesis.assume(2 * numpy.prod(sizes) * unit**3 < 1e9)
    assert_exact(at, dtype, *[n * unit for n in sizes], *flags)


@pytest.mark.parametrize("at", PLACES)
def test_float32_keeps_its_digits_unless_tf32_is_allowed(at):
    x, W = uniform(40, 150, dtype="float32"), uniform(150, 44, dtype="float32")
    (y,), count = compiled(at, lambda x, W: [F.relu(F.matmul(x, W))], x, W, tf32=False)
    assert count == 1
    numpy.testing.assert_allclose(y, numpy.maximum(x.astype(float) @ W, 0), atol=1e-5)


@pytest.mark.parametrize("at", PLACES)
def test_three_gates_with_a_bias(at):
    x, W, b = (whole_numbers(*shape, dtype="float32") for shape in ((9, 20), (3 * 22, 20), (3 * 22,)))

    def function(x, W, b):
        reset, update, candidate = F.split_axis(F.linear(x, W, b), 3, 1)
        return [reset * update - candidate]

    reset, update, candidate = numpy.split(x @ W.T + b, 3, 1)
    (y,), count = compiled(at, function, x, W, b)
    assert count == 1
    numpy.testing.assert_array_equal(y, reset * update - candidate)


@pytest.mark.parametrize("at", PLACES)
def test_a_product_that_adds_to_part_of_an_array(at):
    a, b, total = (whole_numbers(*shape, dtype="float32") for shape in ((10, 12), (12, 18), (10, 30)))

    def function(a, b, total):
        array_ops.matmul(a.array, b.array, out=total.array[:, 5:23], accumulate=True)
        return [total]

    expected = total + numpy.pad(a @ b, ((0, 0), (5, 7)))
    (y,), count = compiled(at, function, a, b, total)
    assert count == 1
    numpy.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("at", PLACES)
def test_nan_and_infinities_stay_in_their_rows_and_columns(at):
    x, W = whole_numbers(37, 23, dtype="float32"), whole_numbers(23, 35, dtype="float32")
    x[3, 5], x[36, 22], x[20, 0], W[2, 34] = numpy.nan, numpy.inf, -numpy.inf, numpy.nan
    with numpy.errstate(invalid="ignore"):
        expected = numpy.maximum((x[:, :, None] * W).sum(1), 0)
    (y,), count = compiled(at, lambda x, W: [F.relu(F.matmul(x, W))], x, W)
    assert count == 1
    numpy.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("at", PLACES)
def test_a_classifiers_loss_gradients_and_update(at):
    arrays = [uniform(*shape, dtype="float32") for shape in ((40, 24), (52, 24), (52,), (10, 52), (10,))]
    labels = numpy.arange(40, dtype="int32") % 11 - 1

    def function(t, x, *weights):
        with dynchain.force_backprop_mode():
            loss = F.softmax_cross_entropy(F.linear(F.tanh(F.linear(x, *weights[:2])), *weights[2:]), t)
            return loss, *[W - 100 * g for W, g in zip(weights, dynchain.grad([loss], weights))]

    expected = [y.array for y in function(labels, *[dynchain.Variable(x.astype(float)) for x in arrays])]
    actual, count = compiled(at, function, labels, *arrays)
    assert count == 5
    for a, b in zip(actual, expected, strict=True):
        assert numpy.linalg.norm(a - b) < 3e-3 * numpy.linalg.norm(b)


@pytest.mark.parametrize("at", PLACES)
@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 3)
@hypothesis.given(first=st.integers(0, 2**31), steps=st.integers(3, 8))
def test_random_epilogues(at, first, steps):
    test_epilogues.assert_a_random_epilogue_is_exact(at, first, steps, small_product)
