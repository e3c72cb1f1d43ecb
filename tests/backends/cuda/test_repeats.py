"""Eager work that recurs with the same addresses is replayed, and still reads its arrays' present values."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends.cuda import _repeats
from tests.operations.harness import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]


def train(autocast):
    dynchain.seed(0)
    model = dynchain.ChainList(L.Convolution2D(3, 16, 3), L.BatchNormalization(16), L.Linear(16, 48), L.Linear(48, 4))
    optimizer = dynchain.optimizers.SGD(0.02).setup(model.to_device(0))
    losses = []
    for step in range(24):
        x, t = model.device.send((numpy.random.randn(8, 3, 6, 6).astype("f"), numpy.random.randint(0, 4, 8)))
        model[1].eps = 1e-5 if step < 16 else 0.5
        with dynchain.autocast(autocast):
            h = F.transpose(F.tanh(model[1](model[0](x))).reshape(8, 16, 16), (0, 2, 1))
            h = F.scaled_dot_product_attention(*F.split_axis(model[2](h, n_batch_axes=2)[:, None], 3, 3))
            loss = F.softmax_cross_entropy(model[3](F.tile(F.sum(h, (1, 2)), 3)), t)
        model.cleargrads()
        loss.backward()
        optimizer.update()
        losses.append(loss.item())
    return [numpy.array(losses), *[array.get() for array in (model[1].avg_var, *[p.array for p in model.params()])]]


@pytest.mark.parametrize("autocast", [None, "float16"])
def test_replayed_calls_give_what_plain_ones_do(autocast, mocker):
    mocker.patch.object(_repeats, "_seen", _repeats._Seen())
    actual = train(autocast)
    launches = [entry[0] for entry in _repeats._seen.graphs.values()]
    assert len(launches) >= 4 and None not in launches
    mocker.patch.object(_repeats, "run", lambda key, work, *arguments: work(*arguments))
    assert_close(actual, train(autocast), 5e-3 if autocast else 1e-4, "result")
