"""Depthwise kernels with formulas on their loads and groups on their results, against float64 on NumPy."""

from unittest import mock

import hypothesis
import numpy
import pytest
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import hopper
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes import slots
from tests.compiler.test_epilogues import PLACES, whole_numbers
from tests.functions.test_attention import uniform


def compiled(at, function, *arrays):
    """Its results in float64, and the names of its depthwise launches. Images are given with their channels last."""
    with at.active(), mock.patch.object(slots, "LEAST_BYTES", 0), dynchain.using_config("use_cudnn", "never"):
        if not hopper.is_present():
            pytest.skip("slots are filled on Hopper")
        arrays, executable = list(map(at.send, arrays)), Executable(keeps_bits=False)
        with executable.recording():
            executable.keep([each.array for each in function(*map(dynchain.Variable, arrays))])
        results = executable.build()
        executable.launch()
        names = [each.name for each in executable.emitted.program.instructions if "depthwise" in each.name]
        return [at.fetch(each).astype(float) for each in results], names


def on_numpy(function, *arrays):
    with numpy.errstate(invalid="ignore"):
        return [y.array for y in function(*[dynchain.Variable(x.astype(float)) for x in arrays])]


def image(x):
    return F.moveaxis(x, -1, 1)


def convolved(x, W, **window):
    return F.convolution_nd(x, W, groups=len(W), **window)


def assert_exact(at, dtype, shape, ksize, edit=lambda x: None, **window):
    """The shift makes the formula's value at zero show, if it were applied to the padding."""
    channels, ones = shape[-1], (1,) * len(ksize)
    x, shift = whole_numbers(*shape, dtype=dtype), whole_numbers(channels, *ones, dtype=dtype)
    W = numpy.sign(whole_numbers(channels, 1, *ksize, dtype=dtype))
    edit(x)

    def function(x, shift, W):
        y = convolved(F.clip(image(x) + shift, -1.0, 1.0), W, **window)
        gx, gW = dynchain.grad([y], [x, W], [F.sign(y)])
        return F.moveaxis(y, 1, -1), F.max(y * 2, (0, *range(2, y.ndim))), gx, gW

    actual, names = compiled(at, function, x, shift, W)
    for a, b in zip(actual, on_numpy(function, x, shift, W), strict=True):
        numpy.testing.assert_array_equal(a, b.astype(x.dtype).astype(float))
    return names


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(
    ("dtype", "shape", "ksize", "window"),
    [
        ("bfloat16", (2, 7, 9, 8), (3, 3), {"pad": 1}),
        ("float16", (2, 8, 8, 6), (3, 3), {"pad": 1, "stride": 2}),
        ("float32", (3, 11, 5), (4,), {"pad": 7, "dilate": 3}),
    ],
)
def test_both_slots_forward_and_backward(at, dtype, shape, ksize, window):
    forward, *backward = assert_exact(at, dtype, shape, ksize, **window)
    assert forward.startswith("add+clip+") and forward.endswith("+max")
    assert len(backward) == 2 and all("clip" in name for name in backward)


@pytest.mark.parametrize("at", PLACES)
def test_nan_and_infinities_pass_as_they_do_eagerly(at):
    def spoil(x):
        x[0, 0, 0, 1], x[1, 6, 8, 2], x[1, 3, 3, 5] = numpy.nan, numpy.inf, -numpy.inf

    assert_exact(at, "bfloat16", (2, 7, 9, 8), (3, 3), spoil, pad=1)


@pytest.mark.parametrize("at", PLACES[1:])
@hypothesis.given(data=st.data())
def test_any_geometry(at, data):
    def among(*values):
        return data.draw(st.sampled_from(values))

    ksize = [among(1, 2, 3, 3, 5, 7) for _ in range(among(1, 2, 2))]
    stride = [among(1, 1, 2, 3) for _ in ksize]
    dilate = [among(1, 1, 2, 5) if step == 1 else 1 for step in stride]
    pad = [data.draw(st.integers(0, k + 1)) for k in ksize]
    size = [max((k - 1) * d - 2 * p, 0) + data.draw(st.integers(1, 30)) for k, d, p in zip(ksize, dilate, pad)]
    shape, dtype = (among(1, 3), *size, among(2, 3, 40, 136)), among("float16", "float32", "float64")
    assert_exact(at, dtype, shape, ksize, stride=stride, pad=pad, dilate=dilate)


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("stride", "offset", "tolerance"), [(1, 100, 1e-4), (2, 0, 1e-5)])
def test_batch_normalization_on_both_sides(at, stride, offset, tolerance):
    """With the offset, the second one's mean is far larger than its deviation, and the filter's gradient is noise."""
    arrays = [
        uniform(*shape, dtype="float32") for shape in ((4, 40 * stride, 30 * stride, 6), (6, 1, 3, 3), (6,), (6,))
    ]
    arrays[3] += offset

    def function(x, W, gamma, beta):
        h = F.relu(F.batch_normalization(image(x), gamma, beta))
        y = F.batch_normalization(convolved(h, W, stride=stride), gamma, gamma)
        return F.moveaxis(y, 1, -1), *dynchain.grad([F.sum(F.sin(y))], [x, gamma] if offset else [x, gamma, W])

    actual, (forward, *backward) = compiled(at, function, *arrays)
    assert "normalize+relu" in forward and "square" in forward
    assert all("normalize" in name for name in backward)
    for a, b in zip(actual, on_numpy(function, *arrays), strict=True):
        assert numpy.linalg.norm(a - b) < tolerance * numpy.linalg.norm(b)


@pytest.mark.parametrize("at", PLACES)
def test_an_operand_that_changes_before_backward_keeps_the_result_stored(at):
    arrays = [whole_numbers(*shape, dtype="float32") for shape in ((2, 5, 6, 4), (4, 1, 1), (4, 1, 3, 3))]

    def function(x, shift, W):
        y = convolved(F.relu(image(x) + shift), W, pad=1)
        total = F.sum(y * y)
        array_ops.multiply(shift.array, total.array, out=shift.array)
        return dynchain.grad([total * total], [W])

    (expected,) = on_numpy(function, *arrays)
    (actual,), _ = compiled(at, function, *arrays)
    numpy.testing.assert_allclose(actual, expected, rtol=1e-6)
