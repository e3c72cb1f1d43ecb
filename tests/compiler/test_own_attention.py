"""dynchain's attention kernels, against float64 with the mask that an eager call draws."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import hopper
from dynchain.backends.cudnn import _attention
from dynchain.backends.ir.program import Call
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes.own_attention import own_attention
from tests.compiler.test_tilings import replayed
from tests.places import KERNEL_PLACES

SCALE = 0.2
KERNELS = ["own_attention", "own_attention_gq", "own_attention_gk_gv"]


@pytest.fixture(params=KERNEL_PLACES[:2])
def place(request, monkeypatch):
    with request.param.active() as active:
        if not hopper.is_present():
            pytest.skip("the kernels are for Hopper")
        if not active.on_gpu:
            monkeypatch.setattr(_attention, "prepared", lambda array: array)
        yield active


def bias_of(kind, batch, heads, queries, keys):
    ahead = numpy.arange(keys) - numpy.arange(queries)[:, None]
    lengths = numpy.linspace(5, keys, batch)[:, None, None, None]
    return {
        None: lambda: None,
        "causal": lambda: numpy.where(ahead <= 0, 0, -numpy.inf),
        "window": lambda: numpy.where(abs(ahead) < 20, 0, -1e9),
        "padding": lambda: numpy.where(numpy.arange(keys) < lengths, 0, -numpy.inf),
        "wide window": lambda: numpy.where(abs(ahead) < 140, 0, -1e9),
        "holes": lambda: numpy.where((ahead == -70) | (ahead > 64), -numpy.inf, (ahead == -135) * -2.0),
        "slopes": lambda: -abs(ahead) / 2.0 ** numpy.arange(3, 3 + heads)[:, None, None],
    }[kind]()


def compiled(place, arrays, bias, ratio, dtype, trains_bias=False):
    """y and the gradients; the mask; and the names of the calls."""
    q, k, v, gy = (F.cast(place.send(x.astype("f")), dtype).array for x in arrays)
    bias = None if bias is None else place.send(bias.astype("f"))
    executable = Executable(keeps_bits=False)

    def step():
        inputs = list(map(dynchain.Variable, (q, k, v, bias)))
        s = F.cast(F.matmul(*inputs[:2], transb=True), "f") * SCALE
        y = F.matmul(F.cast(F.dropout(F.softmax(s if bias is None else s + inputs[3], -1), ratio), dtype), inputs[2])
        return [F.cast(x, "f").array for x in (y, *dynchain.grad([y], inputs[: 3 + trains_bias], [gy]))]

    dynchain.seed(3)
    mask = place.fetch(F.dropout(array_ops.full(q, (*q.shape[:3], k.shape[2]), 1, numpy.dtype("f")), ratio).array)
    with executable.recording():
        executable.keep(step())
    results = executable.build()
    dynchain.seed(3)
    executable.launch()
    return list(map(place.fetch, results)), mask, attention_calls(executable.emitted.program)


def attention_calls(program):
    return [each.name for each in program.instructions if isinstance(each, Call) and "attention" in each.name]


def assert_near(results, expected, share):
    for actual, wanted in zip(results, expected, strict=True):
        numpy.testing.assert_allclose(actual, wanted, 0, abs(wanted).max() * share)


def reference(q, k, v, gy, bias, mask, trains_bias=False):
    s = q @ k.swapaxes(2, 3) * SCALE + (0 if bias is None else bias)
    p = numpy.exp(s - s.max(3, keepdims=True))
    p /= p.sum(3, keepdims=True)
    g = gy @ v.swapaxes(2, 3) * mask
    gs = p * (g - (p * g).sum(3, keepdims=True)) * SCALE
    of_bias = [F.sum_to(gs / SCALE, bias.shape).array] if trains_bias else []
    return p * mask @ v, gs @ k, gs.swapaxes(2, 3) @ q, (p * mask).swapaxes(2, 3) @ gy, *of_bias


def drawn(batch, heads, queries, keys, size, value_size):
    """In sixteenths, which both dtypes hold."""
    rng, sides = numpy.random.RandomState(0), [(queries, size), (keys, size), (keys, value_size), (queries, value_size)]
    return [numpy.round(rng.randn(batch, heads, *each) * 16) / 16 for each in sides]


@pytest.mark.parametrize(
    ("shape", "kind", "ratio", "dtype"),
    [
        ((2, 2, 70, 132, 24, 24), None, 0.3, "bfloat16"),
        ((1, 2, 200, 200, 16, 16), "causal", 0.1, "float16"),
        ((1, 2, 197, 197, 8, 8), "window", 0.5, "float16"),
        ((3, 2, 9, 130, 8, 16), "padding", 0.1, "bfloat16"),
        ((2, 3, 20, 13, 64, 64), "slopes", 0, "float16"),
        ((1, 2, 65, 66, 128, 128), "causal", 0.2, "bfloat16"),
        ((1, 2, 260, 330, 8, 8), "wide window", 0, "float16"),
        ((1, 2, 200, 200, 8, 8), "holes", 0, "float16"),
        ((2, 1, 64, 64, 80, 40), None, 0, "float16"),
        ((1, 2, 7, 6, 32, 72), None, 0.2, "float16"),
    ],
)
def test_values_and_gradients(place, shape, kind, ratio, dtype):
    arrays, bias = drawn(*shape), bias_of(kind, *shape[:4])
    results, mask, calls = compiled(place, arrays, bias, ratio, dtype)
    assert calls == KERNELS
    assert_near(results, reference(*arrays, bias, mask), 2e-3 if dtype == "float16" else 2e-2)


@pytest.mark.parametrize(
    ("shape", "kind", "ratio"),
    [
        ((1, 2, 197, 197, 8, 8), "window", 0.5),
        ((2, 3, 20, 13, 72, 8), "slopes", 0),
        ((2, 1, 130, 136, 8, 8), "causal", 0),
    ],
)
def test_a_trained_bias(place, shape, kind, ratio):
    arrays, bias = drawn(*shape), bias_of(kind, *shape[:4])
    results, mask, calls = compiled(place, arrays, bias, ratio, "float16", True)
    assert calls == KERNELS
    assert_near(results, reference(*arrays, bias, mask, True), 2e-3)


@pytest.mark.parametrize("value", [numpy.nan, numpy.inf])
@pytest.mark.parametrize("spoiled", range(4))
@numpy.errstate(all="ignore")
def test_what_is_not_finite_shows_in_its_own_head(place, spoiled, value):
    arrays = drawn(2, 2, 70, 132, 24, 24)
    arrays[spoiled][1, 0, 66, 3] = value
    results, mask, _ = compiled(place, arrays, None, 0.3, "bfloat16")
    for actual, expected in zip(results, reference(*arrays, None, mask), strict=True):
        numpy.testing.assert_array_equal(numpy.isfinite(actual).all((2, 3)), numpy.isfinite(expected).all((2, 3)))


def test_scores_far_below_zero_leave_the_keys_beyond_the_last_alone(place):
    q, k, v, gy = drawn(2, 2, 70, 132, 24, 24)
    q[..., 0], k[..., 0] = 32, -32
    results, mask, _ = compiled(place, (q, k, v, gy), None, 0.3, "float16")
    assert_near(results, reference(q, k, v, gy, None, mask), 2e-2)


def test_scores_that_grow_from_tile_to_tile(place):
    q, k, v, gy = drawn(2, 2, 70, 260, 24, 24)
    q[..., 0], k[..., 0] = numpy.arange(70) % 5, numpy.arange(260) // 16 * 2
    results, mask, _ = compiled(place, (q, k, v, gy), None, 0.3, "float16")
    assert_near(results, reference(q, k, v, gy, None, mask), 1e-2)


@pytest.mark.parametrize("value", [numpy.nan, numpy.inf, 1e6])
def test_what_a_hidden_key_holds_does_not_matter(place, value):
    (q, k, v, gy), is_visible = drawn(2, 2, 70, 132, 24, 24), numpy.arange(132) % 70 > 65
    expected = reference(q, k, v, gy, numpy.where(is_visible, 0, -numpy.inf), 1)[0]
    k[:, :, ~is_visible] = value
    q, k, v = (F.cast(place.send(x.astype("f")), "bfloat16").array for x in (q, k, v))
    is_visible, executable = place.send(is_visible), Executable(keeps_bits=False)
    with executable.recording():
        s = F.where(is_visible, F.matmul(q, k, transb=True) * SCALE, array_ops.full(q, (), -1e4, q.dtype))
        executable.keep([F.cast(F.matmul(F.softmax(s, -1), v), "f").array])
        del s
    results = executable.build()
    executable.launch()
    assert attention_calls(executable.emitted.program) == KERNELS[:1]
    assert_near(map(place.fetch, results), [expected], 2e-2)


AFTERWARDS = {
    "nothing": lambda p, is_visible: p,
    "the mask": lambda p, is_visible: F.where(is_visible, p, 0),
    "isnan": lambda p, is_visible: F.where(F.isnan(p), 0, p),
}


@pytest.mark.parametrize("afterwards", AFTERWARDS)
@numpy.errstate(all="ignore")
def test_queries_that_see_no_key(place, afterwards):
    """One of them among others, and a whole tile. The second head also has NaN in a query."""
    (q, k, v, _), is_visible = drawn(1, 2, 136, 70, 8, 8), numpy.tri(136, 70, dtype=bool)
    is_visible[3] = is_visible[69] = is_visible[128:] = False
    q[0, 1, 5, 0] = numpy.nan
    arrays = [F.cast(place.send(x.astype("f")), "bfloat16").array for x in (q, k, v)]
    is_visible = place.send(is_visible)

    def step():
        q, k, v = inputs = list(map(dynchain.Variable, arrays))
        p = F.softmax(F.where(is_visible, F.matmul(q, k, transb=True) * SCALE, -numpy.inf), -1)
        y = AFTERWARDS[afterwards](p, is_visible) @ v
        return [F.cast(x, "f").array for x in (y, *dynchain.grad([y], inputs, [F.cos(y).array]))]

    expected = list(map(place.fetch, step()))
    results, program = replayed(place, step)
    assert attention_calls(program) == KERNELS
    for name, actual, wanted in zip(["y", "gq", "gk", "gv"], results, expected):
        is_finite = numpy.isfinite(wanted)
        assert_near([numpy.where(is_finite, actual, 0)], [numpy.where(is_finite, wanted, 0)], 2e-2)
        # Keys and values get no NaN from the tiles that are left out.
        assert name in ("gk", "gv") or numpy.isnan(actual[~is_finite]).all()


@pytest.mark.parametrize(
    ("masked", "afterwards"),
    [
        (lambda s, is_visible: F.where(is_visible, s, -65504) / 0.7, "the mask"),
        (lambda s, is_visible: F.cast(F.where(is_visible, F.cast(s, "f"), -1e9), "e"), "isnan"),
        (lambda s, is_visible: F.cast(F.cast(s, "f") + (F.cast(is_visible, "f") - 1) * 1e9, "e"), "isnan"),
    ],
    ids=["divided", "chosen and cast", "added and cast"],
)
@numpy.errstate(all="ignore")
def test_a_mask_that_overflows_float16_leaves_a_query_no_key(place, masked, afterwards):
    is_visible = numpy.tri(16, dtype=bool)
    is_visible[3] = False
    q, k, v, is_visible = map(place.send, [*[x.astype("e") for x in drawn(1, 2, 16, 16, 8, 8)[:3]], is_visible])

    def step():
        p = F.softmax(masked(F.matmul(q, k, transb=True), is_visible), -1)
        return [(AFTERWARDS[afterwards](p, is_visible) @ v).array]

    expected = list(map(place.fetch, step()))
    results, program = replayed(place, step)
    assert attention_calls(program) == KERNELS[:1] and not expected[0][:, :, 3].any()
    assert_near(results, expected, 2e-2)


def test_huge_scores_pick_one_value(place):
    q, k, v, gy = drawn(2, 2, 70, 132, 24, 24)
    results, mask, _ = compiled(place, (q * 2**22, k, v, gy), None, 0.3, "bfloat16")
    assert_near(results[:1], reference(q * 2**22, k, v, gy, None, mask)[:1], 2e-2)


def recorded_for_cudnn(place, arrays, bias=None, causal=False, ratio=0, window=None, use_cudnn="auto", scale=SCALE):
    """The calls of cuDNN that `F.scaled_dot_product_attention` would make. Recording them needs no cuDNN."""
    q, k, v, gy = (place.send(x.astype("e")) for x in arrays)
    bias = None if bias is None else place.send(numpy.maximum(bias, -60000).astype("e"))
    options, executable = (scale, causal, ratio, place.send(numpy.zeros(2, int)), window), Executable(keeps_bits=False)
    with executable.recording(), dynchain.using_config("use_cudnn", use_cudnn):
        y, statistics = _attention.attention_forward(q, k, v, bias, *options)
        executable.keep([y, *_attention.attention_backward(q, k, v, bias, y, statistics, gy, *options)])
        del y, statistics
    return executable


@pytest.mark.parametrize(
    ("shape", "key_heads", "causal", "kind"),
    [
        ((1, 2, 200, 200, 24, 24), 2, True, None),
        ((1, 4, 70, 135, 24, 24), 2, "end", None),
        ((2, 2, 135, 70, 24, 24), 1, True, None),
        ((1, 2, 70, 200, 24, 24), 2, True, None),
        ((7, 6, 3, 5, 24, 24), 1, False, None),
        ((2, 2, 70, 135, 24, 24), 2, False, "padding"),
    ],
)
def test_in_place_of_cudnn(place, shape, key_heads, causal, kind):
    (q, k, v, gy), group, (batch, _, queries, keys, *_) = drawn(*shape), shape[1] // key_heads, shape
    k, v, bias = k[:, :key_heads], v[:, :key_heads], bias_of(kind, *shape[:4])
    bias = None if bias is None else bias.repeat(queries, 2)
    executable = recorded_for_cudnn(place, (q, k, v, gy), bias, causal)
    results = executable.build()
    executable.launch()
    assert attention_calls(executable.emitted.program) == KERNELS
    if causal:
        bias = numpy.where(numpy.tri(queries, keys, (keys - queries) * (causal == "end")), 0, -numpy.inf)
    y, gq, *others = reference(q, k.repeat(group, 1), v.repeat(group, 1), gy, bias, 1)
    summed = [x.reshape(batch, key_heads, group, keys, -1).sum(2) for x in others]
    assert_near(map(place.fetch, results), [y, gq, *summed], 2e-3)


@pytest.mark.parametrize(
    "options",
    [{"ratio": 0.1}, {"causal": True, "window": 5}, {"use_cudnn": "always"}, {"scale": 1e6}, {"scale": 1e-50}, {}],
)
@pytest.mark.parametrize(("size", "keeps_statistics"), [(8, False), (8, True), (256, False)])
def test_what_stays_with_cudnn(place, options, size, keeps_statistics):
    recorder = recorded_for_cudnn(place, drawn(1, 2, 16, 16, size, size), **options)._recorder
    statistics = [each.outputs[1] for each in recorder._instructions if each.name == "attention"]
    program = recorder.finish(statistics * keeps_statistics)[0]
    stays = options or keeps_statistics or size > 128
    assert attention_calls(own_attention(program)) == (["attention", "attention_backward"] if stays else KERNELS)
