import json
from pathlib import Path

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.testing import record_routes
from tests.functions.pooling.cases import MODES, REGION_CASES, draw, pool_regions, projection, theano_cases
from tests.records.kit import digest

DATA = Path(__file__).parents[2] / "data"
THEANO = json.loads((DATA / "theano_pooling.json").read_text())
CHAINER = json.loads((DATA / "chainer_regions.json").read_text())


def expected_route(place, shape, ksize, stride, pad, mode, ignore_border):
    axes = list(zip(shape[-len(ksize) :], ksize, stride, pad))
    if place.route != "cudnn":
        return {place.route}
    if mode == "sum" or (ignore_border and any(n + 2 * p < k for n, k, _, p in axes)):
        return {"kernel"}
    return {"cudnn"} if ignore_border or mode == "max" else {"cudnn", "kernel"}


@pytest.mark.parametrize("mode", MODES)
def test_pool_agrees_with_theano(place, mode):
    for case in theano_cases():
        shape, ksize, stride = case[:3]
        # Each window and stride is a kernel to build, which is slow for the host.
        if case[4] != mode or (place.name == "host_kernels" and (ksize, stride) != ((3, 2), (4, 3))):
            continue
        x, v = (dynchain.Variable(place.send(draw(shape, seed))) for seed in (0, 2))
        with record_routes() as routes:
            y = F.pool(x, *case[1:])
        assert next(entry.route for entry in routes if entry.operation == "pool") in expected_route(place, *case), case
        gy = dynchain.Variable(place.send(draw(y.shape, 1)))
        results = [y, *dynchain.grad([y], [x], [gy], enable_double_backprop=True)]
        if mode == "max":
            results += dynchain.grad([results[1]], [gy], [v])
            results.append(dynchain.jvp(lambda x, case=case: F.pool(x, *case[1:]), (x,), (v,))[1])
        # Theano refuses the gradient of a padded 'average_exc_pad'.
        out_shape, *expected = THEANO[repr(case)]
        assert list(y.shape) == out_shape, case
        actual = [projection(place.fetch(result)) for result in results[: len(expected)]]
        numpy.testing.assert_allclose(actual, expected, 1e-8, 1e-9, err_msg=str(case))


@pytest.mark.parametrize("case", REGION_CASES, ids=str)
def test_regions_agree_with_chainer(place, case):
    y, gx = (digest(place.fetch(v)) for v in pool_regions(dynchain, place.send, *case))
    # Chainer's roi_pooling_2d loses the gradient of a region whose corners are in the wrong order.
    for actual, expected in zip([y] if case[0] == "roi_pooling_2d" else [y, gx], CHAINER[repr(case)]):
        assert actual[:2] == expected[:2]
        numpy.testing.assert_allclose(actual[2:], expected[2:], 1e-5, 1e-4)
