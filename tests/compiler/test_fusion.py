"""Fused operations against the same calls made eagerly."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from tests.operations.harness import TOLERANCE, assert_close, channels_last
from tests.places import KERNEL_PLACES


@pytest.fixture(params=KERNEL_PLACES[:2])
def place(request):
    with request.param.active() as active:
        yield active


def plain(norm, x, r):
    return F.relu(norm(x))


def residual(norm, x, r):
    return F.relu(r + norm(x))


def residual_alone(norm, x, r):
    return norm(x) + r


def two_branches(norm, x, r):
    return F.relu(norm(x) + norm(r))


def used_twice(norm, x, r):
    h = norm(x)
    total = h + r
    return F.relu(total) * h - total


def doubled(norm, x, r):
    h = norm(x)
    return F.relu(h + h)


def broadcast(norm, x, r):
    return F.relu(norm(x) + r[:1])


def unused(norm, x, r):
    norm(x)
    return x * r


def settings_change(norm, x, r):
    h = norm(x)
    with dynchain.no_backprop_mode():
        constant = F.relu(h)
    return h * constant


def second_order(norm, x, r):
    gx, gr = dynchain.grad([F.relu(norm(x) + r) ** 2], [x, r], enable_double_backprop=True)
    return gx * gr


def to_linear(norm, x, r):
    W = r[0, :, 0]
    with dynchain.autocast():
        return F.cast(F.linear(F.layer_normalization(x, norm.gamma, norm.beta), W, n_batch_axes=3), "f")


@pytest.mark.parametrize(
    ("block", "fused"),
    [
        (plain, "batch_normalization+relu"),
        (residual, "batch_normalization+add+relu"),
        (residual_alone, "batch_normalization+add"),
        (two_branches, "batch_normalization+add+relu"),
        (used_twice, "batch_normalization+add+relu"),
        (doubled, "batch_normalization"),
        (broadcast, "batch_normalization"),
        (unused, "batch_normalization"),
        (settings_change, "batch_normalization"),
        (second_order, "batch_normalization+add+relu"),
        (to_linear, "layer_normalization+cast"),
    ],
)
def test_fusion_changes_rounding_and_nothing_else(place, block, fused):
    def run(wrapper):
        dynchain.seed(0)
        norm = L.BatchNormalization(8).to_device(place.device)
        optimizer = dynchain.optimizers.SGD(0.1).setup(norm)

        @wrapper
        def step(x, r):
            y = block(norm, x, r)
            norm.cleargrads()
            F.mean(y * y).backward()
            optimizer.update()
            return y

        results = []
        for _ in range(5):
            x, r = (
                dynchain.Variable(channels_last(place.send(numpy.random.randn(4, 8, 3, 8).astype("f")))) for _ in "xr"
            )
            results += [step(x, r), x.grad, *([] if r.grad is None else [r.grad])]
        return step, [place.fetch(y) for y in (*results, norm.gamma, norm.beta, norm.avg_mean, norm.avg_var)]

    (_, expected), (step, actual) = run(lambda step: step), run(dynchain.compile(strict=True))
    assert_close(actual, expected, TOLERANCE["bfloat16"] if block is to_linear else 1e-4, "result")
    labels = [entry.split()[-1] for entry in step.explain().splitlines()[2].split(",")]
    assert fused in labels and ("+" in fused or not any("+" in label for label in labels))
    assert "2 replayed" in step.explain()
