import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.testing import record_routes
from dynchain.utils._dtypes import as_dtype
from tests.operations.harness import assert_close
from tests.places import NUMPY, Place

TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}


def uniform(*shape, dtype="float32"):
    return numpy.random.uniform(-1, 1, shape).astype(as_dtype(dtype))


def run(place, arrays, mask=None, **options):
    """From q, k, v and gy: y, the three gradients, and the gradient of <gq, q> with respect to k."""
    q, k, v, gy = (dynchain.Variable(place.send(x)) for x in arrays)
    y = F.scaled_dot_product_attention(q, k, v, None if mask is None else place.send(mask), **options)
    gradients = dynchain.grad([y], [q, k, v], [gy], enable_double_backprop=True)
    second = dynchain.grad([gradients[0]], [k], [dynchain.Variable(q.array)])
    return list(map(place.fetch, [y, *gradients, *second]))


def test_half_precision_scores_may_exceed_the_dtype(place):
    q = place.send(numpy.full((1, 1, 2, 8), 200, "e"))
    v = place.send(numpy.array([1, 3], "e").repeat(8).reshape(1, 1, 2, 8))
    assert (place.fetch(F.scaled_dot_product_attention(q, q, v)) == 2).all()


@pytest.mark.parametrize("offset", [-1e30, 1e30])
def test_a_huge_offset_common_to_a_row_changes_nothing(place, offset):
    arrays = [uniform(1, 2, 4, 8) for _ in range(4)]
    assert_close(run(place, arrays, numpy.full((4, 1), offset, "f")), run(place, arrays), 1e-5, "array")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dropout_acts_on_the_weights_in_training_only(dtype, place):
    q, v = (
        place.send(numpy.zeros((4, 2, 32, 32), dtype)),
        place.send(numpy.tile(numpy.eye(32, dtype=dtype), (4, 2, 1, 1))),
    )
    first, second = (place.fetch(F.scaled_dot_product_attention(q, q, v, dropout_ratio=0.25)) for _ in range(2))
    numpy.testing.assert_allclose(first[first != 0], 1 / 32 / 0.75, rtol=2e-3)
    assert abs((first == 0).mean() - 0.25) < 0.03 and (first != second).any()
    with dynchain.using_config("train", False):
        assert (place.fetch(F.scaled_dot_product_attention(q, q, v, dropout_ratio=0.25)) == 1 / 32).all()


def padding_mask(queries, keys):
    """One sample sees nothing, and in the other whole tiles of keys are hidden."""
    return numpy.arange(keys) >= numpy.array([keys, keys * 2 // 3]).reshape(2, 1, 1, 1)


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("causal", [False, True, "start"])
@pytest.mark.parametrize(
    ("queries", "keys", "make_mask"), [(128, 128, None), (37, 70, None), (256, 256, padding_mask), (24, 40, uniform)]
)
def test_fused_route(queries, keys, make_mask, causal, dtype):
    arrays = [uniform(2, 3, length, 64, dtype=dtype) for length in (queries, keys, keys, queries)]
    mask = make_mask and make_mask(queries, keys)
    expected = run(NUMPY, [x.astype(float) for x in arrays], mask, causal=causal)
    with Place("cudnn").active() as place, record_routes() as routes:
        assert_close(run(place, arrays, mask, causal=causal), expected, TOLERANCE[dtype], "array")
    assert ("scaled_dot_product_attention", "cudnn", {}) in routes, [entry.declined for entry in routes]


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("causal", [False, True])
def test_higher_orders_see_the_fused_kernels_dropout_mask(causal):
    """y is linear in v, so forward mode, which is composed, must reproduce it."""
    with Place("cudnn").active() as place, record_routes() as routes:
        q, k, v = (place.send(uniform(2, 2, 40, 16, dtype="float16")) for _ in range(3))
        y, tangent = dynchain.jvp(lambda v: F.scaled_dot_product_attention(q, k, v, None, 0.5, causal), (v,), (v,))
        assert_close([place.fetch(tangent)], [place.fetch(y)], 1e-2, "tangent")
    assert ("scaled_dot_product_attention", "cudnn", {}) in routes


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("cut", ["separate", "split_axis"])
def test_one_projection_gets_its_gradient(cut):
    def gradient(place, array):
        x = dynchain.Variable(place.send(array))
        parts = F.separate(x.reshape(2, 128, 3, 4, 32), 2) if cut == "separate" else F.split_axis(x, 3, 2)
        heads = [F.swapaxes(part.reshape(2, 128, 4, 32), 1, 2) for part in parts]
        F.sum(F.scaled_dot_product_attention(*heads, causal=True) ** 2).backward()
        return [place.fetch(x.grad)]

    array = uniform(2, 128, 3 * 4 * 32, dtype="float16")
    expected = gradient(NUMPY, array.astype(float))
    assert_close(gradient(Place("cudnn"), array), expected, TOLERANCE["float16"], "array")
