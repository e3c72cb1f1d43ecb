"""Products with generated epilogues, against float64 formulas."""

import contextlib
import itertools
from unittest import mock

import hypothesis
import numpy
import pytest
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen import epilogue
from dynchain.backends.cuda.runtime import hopper, kernel, tuning
from dynchain.backends.ir.program import FusedMatmul
from dynchain.compiler import pipeline, trials
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes import epilogues, thin_products
from dynchain.utils._dtypes import accumulator
from tests.compiler.drawn import DrawnEpilogue
from tests.compiler.norms import SPELLINGS
from tests.compiler.test_passes import Recorded, assert_same, expected_of
from tests.compiler.test_tilings import replayed
from tests.functions.test_attention import uniform
from tests.host import runner
from tests.places import KERNEL_PLACES, NUMPY

PLACES = KERNEL_PLACES[:2]


@contextlib.contextmanager
def always_fused(at, template=epilogue):
    def judge(choices, program):
        return [each.together[0].template is template for each in choices]

    with at.active(), mock.patch.object(epilogues, "LEAST_CELLS", 0 if template is epilogue else 1 << 60):
        if not hopper.is_present():
            pytest.skip("the kernel is for Hopper")
        with mock.patch.object(trials, "faster_together", judge):
            yield


def compiled(at, function, *arrays, template=epilogue):
    """Its results in float64, and how many products were fused."""
    with always_fused(at, template), dynchain.no_backprop_mode():
        arrays, executable = list(map(at.send, arrays)), Executable(keeps_bits=False)
        with executable.recording():
            executable.keep([each.array for each in function(*map(dynchain.Variable, arrays))])
        results = executable.build()
        executable.launch()
        count = sum(type(each) is FusedMatmul for each in executable.emitted.program.instructions)
        return [at.fetch(each).astype(float) for each in results], count


def whole_numbers(*shape, dtype="bfloat16"):
    """Sums of their products are exact in any order."""
    return numpy.random.RandomState(sum(shape)).randint(-2, 3, shape).astype(uniform(1, dtype=dtype).dtype)


def assert_layouts_are_exact(at, dtype, rows, inner, columns, transa, transb):
    a, b = whole_numbers(rows, inner, dtype=dtype), whole_numbers(inner, columns, dtype=dtype)
    expected = (a.astype(float) @ b.astype(float)).astype(a.dtype).astype(float)

    def function(a, b):
        y = F.matmul(a, b, transa, transb)
        return y, F.relu(y)

    (y, positive), count = compiled(at, function, a.T.copy() if transa else a, b.T.copy() if transb else b)
    assert count == 1
    numpy.testing.assert_array_equal(y, expected)
    numpy.testing.assert_array_equal(positive, numpy.maximum(expected, 0))


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("case", [("bfloat16", 264, 24, 264, False, True), ("float16", 136, 72, 40, True, False)])
def test_ragged_tiles(at, case):
    assert_layouts_are_exact(at, *case)


@pytest.mark.parametrize("at", PLACES[1:])
@pytest.mark.parametrize("transb", [False, True])
@pytest.mark.parametrize("transa", [False, True])
@pytest.mark.parametrize("sizes", [(20008, 16, 56), (18000, 328, 120), (4616, 520, 1496)])
def test_blocks_that_take_several_tiles(at, sizes, transa, transb):
    assert_layouts_are_exact(at, "bfloat16", *sizes, transa, transb)


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("pieces", "columns"), [(2, 200), (4, 72)])
def test_gates_with_a_bias(at, pieces, columns):
    x, W, b = whole_numbers(150, 32), whole_numbers(pieces * columns, 32), whole_numbers(pieces * columns)

    def function(x, W, b):
        first, *others = F.split_axis(F.linear(x, W, b), pieces, 1)
        return [sum([F.maximum(first, other + i) * (-1) ** i for i, other in enumerate(others)], first)]

    first, *others = numpy.split(x.astype(float) @ W.astype(float).T + b.astype(float), pieces, 1)
    (y,), count = compiled(at, function, x, W, b)
    assert count == 1
    numpy.testing.assert_array_equal(
        y, first + sum(numpy.maximum(first, x + i) * (-1) ** i for i, x in enumerate(others))
    )


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("axis", "columns"), [(0, 520), (0, 48), (1, 520), (1, 104)])
def test_sums_of_a_residual_with_broadcast_operands(at, axis, columns):
    x, W = whole_numbers(3, 100, 16), whole_numbers(columns, 16)
    residual, gate = whole_numbers(3, 100, columns, dtype="float32"), whole_numbers(3, 1, columns, dtype="float32")

    def function(x, W, residual, gate):
        y = residual + gate * F.cast(F.linear(x, W, n_batch_axes=2), "float32")
        return y, F.sum(y.reshape(300, -1), axis)

    expected = residual + gate * (x.astype(float) @ W.astype(float).T)
    (y, sums), count = compiled(at, function, x, W, residual, gate)
    assert count == 1
    numpy.testing.assert_array_equal(y, expected)
    numpy.testing.assert_array_equal(sums, expected.reshape(300, -1).sum(axis))


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("activation", [F.relu, F.gelu])
def test_nan_and_infinities_pass_as_they_do_eagerly(at, activation):
    x, W = whole_numbers(140, 24), whole_numbers(72, 24)
    x[3, 5], x[139, 23], x[70, 0], W[71, 2] = numpy.nan, numpy.inf, -numpy.inf, numpy.nan
    with at.active():
        expected = at.fetch(activation(F.linear(at.send(x), at.send(W))).array).astype(float)
    (y,), count = compiled(at, lambda x, W: [activation(F.linear(x, W))], x, W)
    assert count == 1 and numpy.isnan(expected).any() and numpy.isinf(expected).any()
    numpy.testing.assert_array_equal(y, expected)


def written_out(x, gamma, beta):
    return F.cast(SPELLINGS["rsqrt"](F.cast(x, gamma.dtype), (0,)) * gamma + beta, x.dtype)


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize("norm", [F.batch_normalization, written_out], ids=["built in", "written out"])
def test_a_batch_norms_sums_in_both_directions(at, norm):
    arrays = [uniform(*shape, dtype="bfloat16") for shape in ((4200, 16), (72, 16), (24, 72), (4200, 24))]
    arrays[0] += 1

    def function(x, W, V, gy):
        with dynchain.force_backprop_mode():
            gamma, beta = (dynchain.Variable(x.xp.full(72, value, accumulator(x.dtype))) for value in (1.5, 0.25))
            y = F.linear(F.tanh(norm(F.linear(x, W), gamma, beta)), V)
            return y, *dynchain.grad([y], [gamma, beta, x], [gy])

    expected = [each.array for each in function(*[dynchain.Variable(x.astype(float)) for x in arrays])]
    actual, count = compiled(at, function, *arrays)
    assert count == 2
    for a, b in zip(actual, expected, strict=True):
        assert numpy.linalg.norm(a - b) < 0.03 * numpy.linalg.norm(b)


@pytest.mark.parametrize("at", KERNEL_PLACES[2:])
@pytest.mark.parametrize(("channels", "filters"), [(24, 144), (256, 64)])
def test_pointwise_convolutions_and_their_gradients(at, channels, filters):
    x, W, gy = (
        whole_numbers(5, channels, 13, 11),
        whole_numbers(filters, channels, 1, 1),
        whole_numbers(5, filters, 13, 11),
    )

    def function(x, W, gy):
        with dynchain.force_backprop_mode(), dynchain.using_config("use_cudnn", "auto"):
            y = F.relu(F.convolution_2d(x, W))
            return [F.moveaxis(each, 1, 3) for each in (y, F.relu(dynchain.grad([y], [x], [gy])[0]))]

    expected = [each.array for each in function(*[dynchain.Variable(each.astype(float)) for each in (x, W, gy)])]
    actual, count = compiled(at, function, x, W, gy)
    assert count >= 1
    for a, b in zip(actual, expected, strict=True):
        numpy.testing.assert_array_equal(a, b.astype(x.dtype).astype(float))


def has_a_long_epilogue(seed, steps, template):
    with always_fused(PLACES[0].values[0], template):
        passes = pipeline.passes(judge=trials.faster_together)
        program = pipeline.run(Recorded(seed, steps, DrawnEpilogue).program, passes)
    return any(type(each) is FusedMatmul and len(each.group.members) > 3 for each in program.instructions)


@pytest.mark.parametrize("at", PLACES)
@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@hypothesis.given(first=st.integers(0, 2**31), steps=st.integers(3, 8))
def test_random_epilogues(at, first, steps):
    assert_a_random_epilogue_is_exact(at, first, steps, epilogue)


def assert_a_random_epilogue_is_exact(at, first, steps, template):
    seed = next(seed for seed in itertools.count(first) if has_a_long_epilogue(seed, steps, template))
    with always_fused(at, template):
        drawn = DrawnEpilogue(seed, at.send, lambda x: array_ops.multiply(x, 2, out=x))

        def work():
            results, drawn.arrays = drawn.run(steps), []
            return results

        actual, program = replayed(at, work)
        actual += map(at.fetch, drawn.inputs)
    assert_same(actual, expected_of(seed, steps, DrawnEpilogue), 0, str(program))


@pytest.mark.parametrize("at", PLACES)
def test_a_gate_of_single_columns_stays_apart(at):
    x, W = whole_numbers(640, 16), whole_numbers(8, 16)

    def function(x, W):
        y = F.linear(x, W[:2])
        return [F.maximum(y[:, 0], y[:, 1])]

    with mock.patch.multiple(thin_products, _SHORT=0, _NARROW=0):  # They do not apply to a 1x1 convolution.
        (y,), count = compiled(at, function, x, W)
    assert count == 0
    numpy.testing.assert_array_equal(y, (x.astype(float) @ W[:2].astype(float).T).max(1))


@pytest.mark.parametrize("at", PLACES)
@pytest.mark.parametrize(("kinds", "fused"), [(("sum", "max"), 1), (("sum", "max", "min"), 0)])
def test_column_reductions_must_fit_beside_the_tile(at, kinds, fused):
    x, W = whole_numbers(300, 16), whole_numbers(72, 16)

    def function(x, W):
        y = F.cast(F.linear(x, W), "float32")
        return [getattr(F, kind)(y, 0) for kind in kinds]

    actual, count = compiled(at, function, x, W)
    assert count == fused
    expected = x.astype(float) @ W.astype(float).T
    numpy.testing.assert_array_equal(actual, [getattr(expected, kind)(0) for kind in kinds])


@pytest.mark.host_kernels
@pytest.mark.parametrize(
    ("broken", "remembered"), [(None, None), ("compiler", None), ("compiler", 0), ("driver", None)]
)
def test_a_kernel_that_fails_its_trial_leaves_the_product_to_the_library(broken, remembered, monkeypatch):
    x, W, judge = whole_numbers(40, 16), whole_numbers(16, 72), trials.faster_together

    def fastest(job, count, prepare, failure, rounds):
        for candidate in range(count if remembered is None else 0):
            prepare(candidate)()
        return 0

    def refuse(*arguments):
        raise RuntimeError("refused")

    monkeypatch.setattr(epilogues, "LEAST_CELLS", 0)
    monkeypatch.setattr(tuning, "known", lambda job, count: remembered)
    monkeypatch.setattr(tuning, "fastest", fastest)
    kernel.generated.cache_clear()
    with runner.kernels_on_host(), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(trials, "faster_together", judge))
        if broken == "compiler":
            build = kernel.Module.launcher
            fault = kernel.Module, "launcher", lambda self, name: (refuse if self.shared_bytes else build)(self, name)
        else:
            fault = hopper, "tensor_map", refuse
        if broken:
            stack.enter_context(mock.patch.object(*fault))
            warned = stack.enter_context(pytest.warns(RuntimeWarning, match="stays apart.*refused"))
        (y,), program = replayed(NUMPY, lambda: [(F.relu(F.matmul(x, W)) + 1).array])
    assert len(program.instructions) == (2 if broken else 1) and not (broken and len(warned) > 1)
    numpy.testing.assert_array_equal(y, numpy.maximum(x.astype(float) @ W.astype(float), 0) + 1)
