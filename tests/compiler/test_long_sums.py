"""Sums that no longer wait for each other, or that are taken in stages, against float64 and against eager calls."""

from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.specs.spelled_out import TYPICAL_PLACES
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes import stages
from dynchain.utils._dtypes import as_dtype
from tests.compiler.norms import SPELLINGS, mean
from tests.operations.harness import assert_close, channels_last
from tests.places import KERNEL_PLACES

pytestmark = pytest.mark.parametrize("at", KERNEL_PLACES[:2])
SHAPE, AXES = (5, 8, 96, 96), (0, 2, 3)
PICKS = [tuple([int(SHAPE[axis] * share) for axis in AXES]) for share in TYPICAL_PLACES]


def normal(*shape, seed=0):
    return numpy.random.RandomState(seed).randn(*shape).astype("f")


def replayed(at, function, *arrays):
    """The results in float64, and the names of what was launched."""
    with at.active(), mock.patch.dict(vars(runtime), multiprocessors=lambda: 132):
        arrays, executable = list(map(at.send, arrays)), Executable(keeps_bits=False)
        with executable.recording():
            executable.keep([each.array for each in function(*map(dynchain.Variable, arrays))])
        with mock.patch.object(stages, "LAUNCH", 0):
            results = executable.build()
        executable.launch()
        names = [each.name for each in executable.emitted.program.instructions]
        return [at.fetch(each).astype(float) for each in results], "+".join(names)


@numpy.errstate(all="ignore")
def on_the_cpu(function, *arrays):
    return [each.array.astype(float) for each in function(*map(dynchain.Variable, arrays))]


def trained(spelling, axes):
    def step(x, gamma, gy):
        y = SPELLINGS[spelling](x, axes) * gamma
        return y, *dynchain.grad([y], [x, gamma], [gy])

    return step


def by_formula(x, gamma, gy, axes):
    x, gamma, gy = (each.astype(float) for each in (x, gamma, gy))
    deviation = numpy.sqrt(x.var(axes, keepdims=True) + 1e-5)
    h, g = (x - x.mean(axes, keepdims=True)) / deviation, gy * gamma
    gx = (g - g.mean(axes, keepdims=True) - h * (g * h).mean(axes, keepdims=True)) / deviation
    return h * gamma, gx, (gy * h).sum(tuple([i for i, n in enumerate(gamma.shape) if n == 1]), keepdims=True)


@pytest.mark.parametrize(
    ("spelling", "dtype", "layout", "tolerance"),
    [
        *[(spelling, "float32", numpy.array, 1e-5) for spelling in SPELLINGS],
        ("rsqrt", "float64", channels_last, 1e-12),
        ("sqrt", "bfloat16", channels_last, 2e-2),
        ("var", "float16", channels_last, 4e-3),
    ],
)
def test_a_batch_norm_and_its_gradients(at, spelling, dtype, layout, tolerance):
    x = 2 * normal(*SHAPE) + 1
    arrays = [layout(each.astype(as_dtype(dtype))) for each in (x, normal(1, 8, 1, 1), normal(*SHAPE, seed=1) + x / 16)]
    actual, names = replayed(at, trained(spelling, AXES), *arrays)
    assert "median_cell" in names
    assert_close(actual, by_formula(*arrays, AXES), tolerance, spelling)


@pytest.mark.parametrize(
    ("shape", "channels", "axes", "layout"),
    [
        ((2, 3, 200, 200), (1, 3, 1, 1), (2, 3), numpy.array),
        ((3, 8, 9, 10), (1, 8, 1, 1), (2, 3), channels_last),
        ((2, 3, 4, 9000), (1, 3, 4, 1), (2, 3), numpy.array),
        ((2, 9000, 2, 4), (1, 1, 2, 4), (1, 3), numpy.array),
        ((2, 16384, 2, 4), (1, 1, 2, 4), (1, 3), numpy.array),
    ],
    ids=["instances", "short instances", "groups", "groups with channels last", "groups in whole lines"],
)
def test_norms_whose_scale_is_summed_along_other_axes(at, shape, channels, axes, layout):
    arrays = [layout(each) for each in (normal(*shape) + 0.25, normal(*channels), normal(*shape, seed=1) + 1)]
    assert_close(replayed(at, trained("rsqrt", axes), *arrays)[0], by_formula(*arrays, axes), 1e-5, "results")


def test_a_variance_keeps_its_digits(at):
    x = normal(*SHAPE)
    x[:, :2] += 1e4
    for channel, (n, i, j) in enumerate([*PICKS, (0, 0, 0)], 1):
        x[n, channel, i, j] = 1e7
    x[:, 5], x[:, 6], x[:, 7] = 1000.1, x[:, 6] * 1e-12, x[:, 7] * 1e15
    (variance,), names = replayed(at, lambda x: [mean((x - mean(x, AXES)) ** 2, AXES)], x)
    assert "median_cell" in names and (variance >= 0).all()
    # The mean itself is a float32, in an eager call too, and its error adds to the variance.
    x, error = x.astype(float), 4 * numpy.finfo("f").eps * x.mean(AXES, float)
    assert (abs(variance.ravel() - x.var(AXES)) <= 1e-5 * x.var(AXES) + error**2).all()


def test_a_norm_far_from_zero_is_as_good_as_its_mean(at):
    arrays = normal(*SHAPE) + 1e4, normal(1, 8, 1, 1), normal(*SHAPE, seed=1)
    actual, _ = replayed(at, trained("rsqrt", AXES), *arrays)
    assert_close(actual, by_formula(*arrays, AXES), 1e4 * numpy.finfo("f").eps, "results")


def spoiled():
    x = normal(*SHAPE)
    x[0, :5, 0, 0], x[1, 3, 0, 0] = (numpy.nan, numpy.inf, -numpy.inf, numpy.inf, 1e30), -numpy.inf
    for n, i, j in PICKS[:2]:
        x[n, 5, i, j] = numpy.inf
    return x


def test_nan_and_infinities_pass_through_a_norm_as_they_do_eagerly(at):
    arrays = spoiled(), normal(1, 8, 1, 1), normal(*SHAPE, seed=1)
    arrays[2][0, 6, 0, 0] = numpy.inf
    step = trained("rsqrt", AXES)
    assert_close(replayed(at, step, *arrays)[0], on_the_cpu(step, *arrays), 1e-4, "results")


@pytest.mark.parametrize("centre", [0.5, numpy.inf, numpy.nan])
def test_moments_about_any_centre_are_what_they_are_eagerly(at, centre):
    def function(x, centre):
        deviations = x - (F.minimum(F.max(x, AXES, keepdims=True), centre * 0 + 1) + centre)
        return mean(deviations * deviations, AXES), mean(-deviations, AXES)

    arrays = spoiled(), numpy.full((1, 8, 1, 1), centre, "f")
    actual, names = replayed(at, function, *arrays)
    assert "recombine" in names
    numpy.testing.assert_allclose(actual, on_the_cpu(function, *arrays), 1e-4)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, w: F.square(x / mean(abs(x), AXES)),
        lambda x, w: w * (x - mean(x, AXES)),
        lambda x, w: F.exp(x - mean(x, AXES)),
        lambda x, w: F.cast(F.cast(x - mean(x, AXES), "bfloat16"), "f"),
    ],
    ids=["scaled to stay in range", "weighted", "not linear", "rounded on purpose"],
)
def test_what_would_lose_digits_or_range_is_left_as_it_is(at, term):
    _, names = replayed(at, lambda x, w: [F.sum(term(x, w), AXES)], normal(*SHAPE), normal(*SHAPE))
    assert "recombine" not in names


@pytest.mark.parametrize("scaled", [lambda x, peak: x / peak, lambda x, peak: (1 / peak) * x], ids=["over", "times"])
def test_terms_that_their_maximum_keeps_in_range_do_not_overflow(at, scaled):
    def function(x):
        return [F.sum(scaled(x, F.max(x, AXES, keepdims=True)), AXES)]

    x = abs(normal(*SHAPE)) * 1e35
    assert_close(replayed(at, function, x)[0], on_the_cpu(function, x.astype(float)), 1e-5, "sums")
