"""Arithmetic on bare arrays in a recording, against the library's own results."""

import itertools

import numpy
import pytest

import dynchain
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Foreign
from dynchain.compiler.cupy_arithmetic import _FORMULAS, recorded
from dynchain.compiler.executable import Executable
from dynchain.utils._dtypes import as_dtype
from tests.places import KERNEL_PLACES, Place

VALUES = numpy.array([0.1, -0.1, 0, 1, -1, 2.5, -3, 7, 300, 1e-3, numpy.inf, -numpy.inf, numpy.nan])


def assert_alike(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    tolerance = {1: 0, 2: 1e-2 if expected.dtype.kind != "f" else 1e-3, 4: 1e-6, 8: 1e-14}[expected.itemsize]
    numpy.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance)


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@numpy.errstate(all="ignore")
def test_each_formula_is_its_ufunc(at, dtype):
    with at.active():
        x, xp, executable = at.send(VALUES.astype(dtype)), runtime.xp, Executable(keeps_bits=False)
        ways = {1: [(x,)], 2: [(x[:, None], x), (x, 0.1), (2, x), (x, 2)], 3: [(x > 0, x, -1e9), (x > 0, 0, x)]}
        calls = [(name, each) for name, own in _FORMULAS.items() if name != "copy" for each in ways[len(own.operands)]]
        calls = [(name, each) for name, each in calls if at.on_gpu or name != "where" or each[1] is not x]
        expected = [at.fetch(getattr(xp, name)(*operands)) for name, operands in calls]
        with executable.recording():
            executable.keep([recorded(getattr(xp, name), name, *operands) for name, operands in calls])
        results = executable.build()
        executable.launch()
        for actual, wanted in zip(results, expected, strict=True):
            assert_alike(at.fetch(actual), wanted)


def in_place(xp, x, y):
    x = x * 1
    x *= y
    x[1:] -= 2
    xp.exp(-abs(y), out=x[0])
    return x


def shifted_in_place(xp, x, y):
    x = x + y
    x[1:] += x[:-1]
    return x


def narrowed_in_place(xp, x, y):
    x = x.astype("e")
    x += y.astype("d")
    return x


FUSED = [
    lambda xp, x, y: (1 - x) * y / 3,
    lambda xp, x, y: x**2 + y**0.5 + x**-1,
    lambda xp, x, y: xp.where(x > 0.1, xp.sqrt(x), -y) * (y <= 1),
    lambda xp, x, y: (x == 0.1).astype("f") + xp.maximum(y, 0).astype("d"),
    lambda xp, x, y: (x.T * 2).reshape(-1),
    lambda xp, x, y: xp.tanh(x.T),
    in_place,
]
FOREIGN = [
    lambda xp, x, y: (x > 0) + 1,
    lambda xp, x, y: xp.clip(x, -9, 9).astype("i") * y,
    lambda xp, x, y: x * numpy.float64(0.1),
    lambda xp, x, y: xp.add(x, y, dtype="d"),
    shifted_in_place,
    narrowed_in_place,
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        *itertools.product(FUSED + FOREIGN, [("float32",) * 2, ("float16",) * 2]),
        *itertools.product(FUSED[:4], [("float16", "float64"), ("bfloat16",) * 2]),
    ],
)
def test_a_step_of_raw_cupy(function, dtypes):
    xp = pytest.importorskip("cupy")
    with Place("kernel").active() as gpu:
        step = dynchain.compile(lambda x, y: [y := function(xp, x, y), y.strides], strict=True)
        for shift in range(4):
            x, y = numpy.stack([numpy.roll(VALUES, shift + i) for i in range(5)]), numpy.roll(VALUES, -shift)
            x, y = (gpu.send(each.astype(as_dtype(dtype))) for each, dtype in zip((x, y), dtypes))
            (actual, strides), expected = step(x, y), function(xp, x, y)
            assert_alike(gpu.fetch(actual), gpu.fetch(expected))
            assert strides == expected.strides
        (replay,) = step._replays()
        if "bfloat16" not in dtypes:
            assert (Foreign in map(type, replay.executable.emitted.program.instructions)) == (function in FOREIGN)
