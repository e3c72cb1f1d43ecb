"""Products that make their tall operand themselves, against float64 on NumPy."""

from unittest import mock

import hypothesis
import numpy
import pytest
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes import prologues
from dynchain.utils._dtypes import accumulator
from tests.compiler.test_epilogues import PLACES, always_fused, whole_numbers
from tests.compiler.test_slots import on_numpy
from tests.functions.test_attention import uniform


def compiled(at, function, *arrays):
    """Its results in float64, and the names of the launches that have a prologue."""
    with always_fused(at), mock.patch.object(prologues, "LEAST_BYTES", 0):
        arrays, executable = list(map(at.send, arrays)), Executable(keeps_bits=False)
        with executable.recording():
            executable.keep([each.array for each in function(*map(dynchain.Variable, arrays))])
        results = executable.build()
        executable.launch()
        names = [each.name for each in executable.emitted.program.instructions if getattr(each, "prologue", None)]
        return [at.fetch(each).astype(float) for each in results], names


def assert_exact(at, dtype, rows, inner, columns, sources, has_epilogue, edit=lambda x: None):
    """The shift would show, if it were applied beyond the matrix."""
    x, shift, W = (whole_numbers(*shape, dtype=dtype) for shape in ((rows, inner), (inner,), (columns, inner)))
    other = x[::-1].copy()
    edit(x)

    def function(x, other, shift, W):
        h = F.relu(x + shift - other if sources == 2 else x + shift)
        y = F.linear(h, W)
        return h, F.relu(y) if has_epilogue else y

    actual, names = compiled(at, function, x, other, shift, W)
    assert len(names) == 1
    for a, b in zip(actual, on_numpy(function, x, other, shift, W), strict=True):
        numpy.testing.assert_array_equal(a, b.astype(x.dtype).astype(float))


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("case", [("bfloat16", 300, 72, 24, 2, True), ("float16", 140, 24, 72, 1, False)])
def test_ragged_tiles(at, case):
    assert_exact(at, *case)


@pytest.mark.parametrize("at", PLACES[1:])
@hypothesis.given(
    dtype=st.sampled_from(["bfloat16", "float16"]),
    rows=st.integers(20, 300) | st.integers(30000, 90000),
    sizes=st.tuples(st.integers(2, 50), st.integers(2, 16)),
    sources=st.integers(1, 2),
    has_epilogue=st.booleans(),
)
def test_any_sizes(at, dtype, rows, sizes, sources, has_epilogue):
    assert_exact(at, dtype, rows, *[8 * n for n in sizes], sources, has_epilogue)


@pytest.mark.parametrize("at", PLACES[1:])
@pytest.mark.parametrize("sources", [1, 2])
def test_the_widest_tile(at, sources):
    assert_exact(at, "bfloat16", 40001, 520, 256, sources, True)


@pytest.mark.parametrize("at", PLACES)
def test_nan_and_infinities_pass_as_they_do_eagerly(at):
    def spoil(x):
        x[3, 5], x[299, 71], x[70, 0] = numpy.nan, numpy.inf, -numpy.inf

    assert_exact(at, "bfloat16", 300, 72, 24, 2, True, spoil)


@pytest.mark.parametrize("at", PLACES)
def test_a_bottleneck_between_batch_norms_in_both_directions(at):
    shapes = (4200, 48), (4200, 48), (16, 48), (48, 16), (4200, 48)
    arrays = [uniform(*shape, dtype="bfloat16") for shape in shapes]

    def normalized(x):
        gamma, beta = (x.xp.full(x.shape[1], value, accumulator(x.dtype)) for value in (1.5, 0.25))
        return F.batch_normalization(x, gamma, beta)

    def function(x, residual, W, V, gy):
        y = normalized(F.linear(F.tanh(normalized(F.linear(F.tanh(normalized(x) + residual), W))), V))
        return y, *dynchain.grad([y], [x, W, V], [gy])

    actual, names = compiled(at, function, *arrays)
    assert any("add+tanh+matmul" in name and "square" in name for name in names)
    assert any(name.startswith("channel_gradient+matmul") for name in names)
    for a, b in zip(actual, on_numpy(function, *arrays), strict=True):
        assert numpy.linalg.norm(a - b) < 0.03 * numpy.linalg.norm(b)


@pytest.mark.parametrize("at", PLACES)
def test_what_is_written_between_the_two_is_not_overtaken(at):
    x, W = whole_numbers(140, 24), whole_numbers(16, 24)

    def function(x, W):
        h = F.relu(x)
        array_ops.multiply(x.array[-16:], h.array[:16], out=W.array)
        array_ops.multiply(x.array, 2, out=x.array)
        return F.linear(h, W), x

    actual, _ = compiled(at, function, x.copy(), W.copy())
    for a, b in zip(actual, on_numpy(function, x, W), strict=True):
        numpy.testing.assert_array_equal(a, b)
