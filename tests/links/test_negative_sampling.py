import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import testing


def layer(place, dtype="float32", labels=6):
    link = L.NegativeSampling(8, range(1, labels + 1), 4, dtype=dtype)
    link.W.array[...] = numpy.random.uniform(-1, 1, link.W.shape)
    link.cleargrads()
    return link.to_device(place.device)


def batch(place, t, dtype="float32"):
    x = numpy.random.uniform(-1, 1, (len(t), 8)).astype(dtype)
    return dynchain.Variable(place.send(x)), place.send(numpy.array(t, "i"))


def test_starts_at_zero_and_saves_only_its_weights():
    link = L.NegativeSampling(3, [1, 16, 81], 2, dtype="float64")
    assert link.W.dtype == float and link.W.array.tolist() == [[0] * 3] * 3
    assert list(dynchain.serializers.serialize(link)) == ["W"]
    shares = numpy.bincount(link.sampler.sample(50000)) / 50000
    numpy.testing.assert_allclose(shares, numpy.array([1, 8, 27]) / 36, atol=0.01)


def test_calls_the_function_through_its_module(place):
    link, (x, t), shapes = layer(place), batch(place, [2, -1, 5]), []
    with testing.patch("chainer.functions.loss.negative_sampling.negative_sampling") as entry:
        loss, samples = link(x, t, reduce="no", return_samples=True)
    assert entry.call_count == 1 and entry.call_args.args[3] == link.sampler.sample
    assert place.fetch(samples)[:, 0].tolist() == [2, -1, 5] and place.fetch(loss)[1] == 0
    again = F.negative_sampling(x, t, link.W, lambda shape: shapes.append(shape) or samples, 4, "no")
    assert shapes == [(3, 5)] and place.fetch(again).tolist() == place.fetch(loss).tolist()


def test_is_one_node_that_never_takes_cudnn(place):
    link = layer(place)
    with testing.record_routes() as routes:
        link(*batch(place, [0, 1])).backward()
    route = "numpy" if place.name == "numpy" else "kernel"
    assert [entry[:2] for entry in routes] == [("negative_sampling", route), ("negative_sampling_grad", route)]


def test_a_sampler_may_hand_out_one_array_twice(place):
    link, (x, t), fixed = layer(place), batch(place, [0, 1]), place.send(numpy.full((2, 5), 3, "i"))
    first = F.negative_sampling(x, t, link.W, lambda shape: fixed, 4)
    F.negative_sampling(x, t + 4, link.W, lambda shape: fixed, 4)
    first.backward()
    assert place.fetch(link.W.grad).any(1).tolist() == [True, True, False, True, False, False]


def test_read_only_samples_are_left_alone():
    fixed = numpy.broadcast_to(numpy.int32(1), (1, 3))
    ones = numpy.ones((2, 2), "f")
    _, samples = F.negative_sampling(ones[:1], numpy.zeros(1, "i"), ones, lambda shape: fixed, 2, return_samples=True)
    assert samples.tolist() == [[0, 1, 1]]


def test_an_ignored_example_may_hold_anything(place):
    link, (x, t) = layer(place), batch(place, [1, -1])
    x.array[1] = numpy.nan
    loss = link(x, t)
    loss.backward()
    assert all(numpy.isfinite(place.fetch(value)).all() for value in (loss, x.grad, link.W.grad))
    assert not place.fetch(x.grad)[1].any()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_repeatable(place, dtype):
    runs = []
    for _ in range(2):
        dynchain.seed(1)
        link, (x, t) = layer(place, dtype), batch(place, numpy.arange(60) % 3, dtype)
        with dynchain.using_config("cudnn_deterministic", True):
            loss = link(x, t)
            loss.backward()
        runs.append([place.fetch(value).tobytes() for value in (loss, x.grad, link.W.grad)])
    assert runs[0] == runs[1]


@pytest.mark.gpu
def test_devices():
    link = L.NegativeSampling(2, [1, 2], 1)
    moved = link.copy().to_device(0)
    assert moved.sampler.use_gpu and not link.sampler.use_gpu
    x, t = moved.device.send((numpy.ones((1, 2), "f"), numpy.zeros(1, "i")))
    with pytest.raises(TypeError, match="one device"):
        F.negative_sampling(x, t, moved.W, link.sampler.sample, 1)
    assert isinstance(moved.to_cpu().sampler.sample(2), numpy.ndarray)
