"""Losses, noise and scores inside a compiled step: each is captured, and replays draw what eager calls would."""

import pytest

import dynchain
import dynchain.functions as F
from dynchain.utils import WalkerAlias
from tests.compiler.test_compile import compare, replays
from tests.places import KERNEL_PLACES


def halved(t):
    return dynchain.as_variable(t) // 2


def sampled(world, y, t):
    if not hasattr(world, "sampler"):
        world.sampler = WalkerAlias([1, 2, 3, 4]).to_device(world.place.device)
    return F.negative_sampling(y, t, world.model.second.W[:, :4], world.sampler.sample, 3)


LOSSES = {
    "negative sampling": sampled,
    "noise": lambda world, y, t: F.sum(y * F.gumbel_softmax(F.zoneout(F.rrelu(y), F.gaussian(y, y)), 1.0)),
    "likelihoods": lambda world, y, t: (
        F.sigmoid_cross_entropy(y[:, 0], halved(t)) + F.gaussian_nll(y, 0.5, y) * F.decov(y)
    ),
    "scores": lambda world, y, t: F.sum(y) * F.binary_accuracy(y[:, 0], halved(t)) * F.r2_score(y, y * 2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_is_replayed(place, name):
    loss = LOSSES[name]
    assert replays(compare(place, lambda world, x, t: world.update(loss(world, world.model(x), t)))) >= 7


@pytest.mark.gpu
@pytest.mark.parametrize("place", KERNEL_PLACES[1:], indirect=True)
def test_with_cupys_own_kernels(place):
    """These call CuPy's `arange` and `argmax`, which only a real graph can record."""

    def step(world, x, t):
        y = world.model(x)
        return world.update(F.hinge(y, t) * F.cast(F.sum(F.recall(y, halved(halved(t)), 1)[0]) + 1, "f"))

    assert replays(compare(place, step)) >= 7
