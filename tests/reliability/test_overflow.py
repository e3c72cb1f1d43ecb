"""Squares that overflow give the right answer or NaN, and never a zero that would pass for one."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers
from dynchain.optimizer_hooks._norms import _squared_norm
from dynchain.utils._dtypes import as_dtype

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NORMS = {
    "layer": F.layer_normalization,
    "rms": lambda x, gamma, beta: F.rms_normalization(x, gamma),
    "batch": F.batch_normalization,
    "group": lambda x, gamma, beta: F.group_normalization(x, 1, gamma, beta),
}


def calls(place, function, *arrays, dtype="float32"):
    """The results of an eager call, and of a replay where there are kernels."""
    arrays, step = [place.send(numpy.asarray(x).astype(as_dtype(dtype))) for x in arrays], dynchain.compile(function)
    with dynchain.no_backprop_mode():
        return [place.fetch(each(*arrays)).astype("d") for each in (function, step, step)]


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_whose_squares_overflow_is_nan(place, name):
    signs = numpy.array([[1, -1], [-1, 1]])
    along = signs * [1e25, 3] if name == "batch" else signs * [[1e25], [3]]
    for y in calls(place, NORMS[name], along, [1, 1], [0, 0]):
        large, small = y.T if name == "batch" else y
        is_right = place.route == "cudnn" and numpy.allclose(large, [1, -1])  # Its sums may be wider.
        assert is_right or numpy.isnan(large).all()
        numpy.testing.assert_allclose(small, [-1, 1], 1e-4)


@pytest.mark.parametrize(("dtype", "wide", "size"), [("bfloat16", "f", 1e25), ("float64", "d", 1e200)])
def test_batch_normalization_overflows_alike_in_other_dtypes(place, dtype, wide, size):
    x = place.send(numpy.array([[size, -3], [-size, 3]]).astype(as_dtype(dtype)))
    y = F.batch_normalization(x, place.send(numpy.ones(2, wide)), place.send(numpy.zeros(2, wide)))
    large, small = place.fetch(y).astype("d").T
    assert (place.route == "cudnn" and numpy.allclose(large, [1, -1])) or numpy.isnan(large).all()
    numpy.testing.assert_allclose(small, [-1, 1], 1e-4)


def test_a_local_response_whose_squares_overflow_is_nan(place):
    for y in calls(place, lambda x: F.local_response_normalization(x, 1, 0, 1, 0.5), [[1e25, -3]]):
        numpy.testing.assert_allclose(y, [[numpy.nan, -1]], 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_infinite_variance_gives_beta_or_in_half_precision_nan(place, dtype):
    arrays, zero = ([[4, 4]], [1, 1], [3, 0], [0, 0], [numpy.inf, 4]), numpy.nan if "16" in dtype else 0
    for y in calls(place, F.fixed_batch_normalization, *arrays, dtype=dtype):
        numpy.testing.assert_allclose(y, [[3 + zero, 2]], 1e-4)
    x, *others = [place.send(numpy.asarray(each).astype(as_dtype(dtype))) for each in arrays]
    F.sum(F.fixed_batch_normalization(x := dynchain.Variable(x), *others)).backward()
    _, tangent = dynchain.jvp(lambda x: F.fixed_batch_normalization(x, *others), (x.array,), (x.array,))
    for slope in (place.fetch(x.grad).astype("d"), place.fetch(tangent).astype("d") / 4):
        numpy.testing.assert_allclose(slope, [[zero, 0.5]], 1e-4)


def assert_only_the_first_channel_is_nan(place, link, x):
    """`link` has seen `x` alone, and has no decay."""
    small = x[:, 1].astype("d")
    with dynchain.using_config("train", False):
        for y in calls(place, lambda x: link(x), x, dtype=link.gamma.dtype):
            assert numpy.isnan(y[:, 0]).all()
            numpy.testing.assert_allclose(y[:, 1], (small - small.mean()) / numpy.sqrt(small.var(ddof=1) + 2e-5), 4e-3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [("float16", 300), ("bfloat16", 1e25), ("float32", 1e25)])
def test_a_running_variance_that_overflows_gives_nan(place, dtype, size, compiled):
    link, x = L.BatchNormalization(2, 0, dtype=dtype).to_device(place.device), numpy.array([[size, 1], [-size, 5]])
    step = dynchain.compile(lambda x: link(x)) if compiled else link
    for batch in (x / size, x / size, x):
        step(place.send(batch.astype(as_dtype(dtype))))
    assert_only_the_first_channel_is_nan(place, link, x)
    if dtype == "float32":  # The link may go on to another route.
        assert numpy.isnan(place.fetch(link.avg_var)[0])


@pytest.mark.parametrize("way", ["astype", "load"])
def test_a_variance_that_overflowed_in_float16_gives_nan_in_float32(place, way):
    half, x = L.BatchNormalization(2, 0, dtype="float16"), numpy.float16([[300, 1], [-300, 5]])
    half.to_device(place.device)(place.send(x))
    if way == "load":
        (link := L.BatchNormalization(2).to_device(place.device)).load_state_dict(half.state_dict())
    else:
        link = half.astype("float32")
    assert numpy.isnan(place.fetch(link.avg_var)[0])
    assert_only_the_first_channel_is_nan(place, link, x)


def test_softmax_of_infinity_is_nan(place):
    for y in calls(place, F.softmax, [[numpy.inf, 0], [0, 0]]):
        assert numpy.isnan(y[0, 0]) and (y[1] == 0.5).all()


def step_for(place, optimizer, gradient, hook=None):
    link = L.Linear(2, 2, nobias=True, initialW=1.0).to_device(place.device)
    optimizer.setup(link)
    if hook is not None:
        optimizer.add_hook(hook)
    link.W.grad = place.send(numpy.full((2, 2), gradient, "f"))
    optimizer.update()
    return 1 - place.fetch(link.W)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["GradientClipping", "GradientLARS"])
def test_gradients_whose_squares_overflow_give_the_right_step(place, name, compiled):
    shapes, draws = [(9, 1000), (3,)], numpy.random.default_rng(0)
    link = dynchain.ChainList(*[L.Bias(0, shape) for shape in shapes]).to_device(place.device)
    optimizer = optimizers.SGD(1).setup(link)
    optimizer.add_hook(hook := getattr(optimizer_hooks, name)(0.5))

    def update(*gradients):
        for param, gradient in zip(link.params(), gradients):
            param.grad = (dynchain.Variable(gradient) * 1).array
        optimizer.update()

    step = dynchain.compile(update, strict=place.route != "numpy") if compiled else update
    for size in (1, 1e-12, 1e17, 1e18, 1e20, 1e34, 1):  # At 1e18 each square fits, but not their sum.
        gradients = [(draws.standard_normal(shape) * size).astype("f").astype("d") for shape in shapes]
        for param in link.params():
            param.array[...] = 0.5
        step(*[place.send(g.astype("f")) for g in gradients])
        norm = numpy.sqrt(sum((g * g).sum() for g in gradients))
        for param, g in zip(link.params(), gradients):
            lars = 0.5 * g.size**0.5 / (1e-9 + numpy.sqrt((g * g).sum()))
            factor = lars if name == "GradientLARS" else min(1, 0.5 / norm)
            numpy.testing.assert_allclose(place.fetch(param), 0.5 - factor * g, 1e-5, 1e-6)
        if name == "GradientClipping":
            numpy.testing.assert_allclose(place.fetch(hook.norm), norm, 1e-5)


@pytest.mark.parametrize("hook", [lambda: optimizer_hooks.GradientClipping(2), optimizer_hooks.GradientLARS])
def test_a_factor_below_float32s_normal_numbers_does_not_drop_the_gradient(place, hook):
    expected = 0.5 if place.route == "numpy" else numpy.nan
    numpy.testing.assert_allclose(step_for(place, optimizers.SGD(0.5), 3e38, hook()), expected, 1e-5)


def test_the_joint_norm_of_many_kinds_of_gradient(place):
    draws = numpy.random.default_rng(0)
    arrays = [place.send(draws.standard_normal((2, 3), "f") * 1e20) for _ in range(170)]  # More than one launch takes.
    large = place.send(draws.standard_normal((130, 130), "f") * 1e20)
    arrays += [large, large.T, large[1:], large[::2, ::-1], large[:0], large[0, 0, ...]]
    arrays += [place.send((draws.standard_normal(20000) * 1e20).astype(as_dtype("bfloat16")))]
    scales = [None] * (len(arrays) - 3) + [4] * 3
    expected = sum(((place.fetch(x).astype("d") / (scale or 1)) ** 2).sum() for x, scale in zip(arrays, scales))
    numpy.testing.assert_allclose(place.fetch(_squared_norm(arrays, scales)), expected, 1e-5)


def test_adafactor_takes_any_gradient_whose_square_fits(place):
    numpy.testing.assert_allclose(step_for(place, optimizers.Adafactor(0.25), 1e12), 0.25, 1e-5)


@pytest.mark.parametrize("optimizer", [optimizers.Adafactor, optimizers.Muon])
def test_a_matrix_rule_does_not_stand_still_when_squares_overflow(place, optimizer):
    assert numpy.isnan(step_for(place, optimizer(), 1e25)).all()


def test_a_padded_query_that_the_mask_hides_may_hold_nan(place):
    x = dynchain.Variable(place.send(numpy.array([[[[1, 2], [numpy.nan, numpy.nan]]]], "f")))
    y = F.scaled_dot_product_attention(x, x, x, place.send(numpy.array([[True, False], [False, False]])))
    F.sum(y).backward()
    numpy.testing.assert_allclose(place.fetch(y)[0, 0], [[1, 2], [0, 0]], 1e-5)
    numpy.testing.assert_allclose(place.fetch(x.grad)[0, 0], [[1, 1], [0, 0]], 1e-5, 1e-6)
