"""`explain` says why a product or a depthwise kernel did not take in its neighbour. Nothing is built or run."""

from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import pipeline
from dynchain.compiler.executable import Executable
from dynchain.utils._dtypes import as_dtype
from tests.host.runner import kernels_on_host

WIDE, TALL, IMAGES = [(4096, 64), (512, 64)], [(1 << 16, 128), (32, 128)], [(16, 64, 64, 64), (64, 1, 3, 3)]


def obstacles(function, shapes, is_faster=True):
    xs, found = [numpy.zeros(shape, as_dtype("bfloat16")) for shape in shapes], {}
    with kernels_on_host(), dynchain.no_backprop_mode(), mock.patch.object(scope, "in_compiled_step", True):
        with Executable(keeps_bits=False).recording():
            recorder = scope.recorder
            outputs = [recorder.view(function(*map(dynchain.Variable, xs)).array)]
        passes = pipeline.passes(found, judge=lambda choices, program: [is_faster] * len(choices))
        pipeline.run(recorder.finish(outputs)[0], passes)
    return [(size, why) for size, why in found.values() if why.startswith("no ")]


def depthwise(x, W):
    return F.convolution_2d(F.moveaxis(x, 3, 1), W, pad=1, groups=len(W))


@pytest.mark.parametrize(
    ("function", "shapes", "why"),
    [
        (lambda x, W: F.relu(F.linear(x, W)[:, :40]), WIDE, "no epilogue, since it reads other cells than a tile has"),
        (lambda x, W: F.linear(F.softmax(x), W), TALL, "no prologue, since its cells need others"),
        (
            lambda x, W: depthwise(x[:8] * x[8:], W),
            IMAGES,
            "no formula on the kernel's loads, since it is not made of one array that lies as it does",
        ),
        (
            lambda x, W: F.relu(depthwise(x, W)[:, :, ::2]),
            IMAGES,
            "no group on the kernel's results, since it tells the cells of a channel apart",
        ),
    ],
    ids=["epilogue", "prologue", "opening", "ending"],
)
def test_a_refusal_has_its_reason(function, shapes, why):
    assert [reason for _, reason in obstacles(function, shapes)] == [why]


@pytest.mark.parametrize(
    ("function", "shapes", "size", "what"),
    [
        (lambda x, W: F.relu(F.linear(x, W)), WIDE, 4 << 20, "epilogue"),
        (lambda x, W: F.linear(F.relu(x), W), TALL, 16 << 20, "prologue"),
    ],
)
def test_a_trial_is_an_obstacle_only_if_it_is_lost(function, shapes, size, what):
    assert obstacles(function, shapes, False) == [(size, f"no {what}, since one kernel did not win its trial")]
    assert not obstacles(function, shapes)
