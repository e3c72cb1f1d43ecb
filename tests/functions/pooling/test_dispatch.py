import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain import testing
from dynchain.functions.pooling import pooling_nd_kernel
from tests.places import KERNEL_PLACES

GENERATORS = ["PoolingNDKernelForward", "PoolingNDKernelBackward"]
MODULE = "chainer.functions.pooling.pooling_nd_kernel"


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("options", [{}, {"wraps": None}, {"autospec": True}], ids=str)
def test_source_is_generated_once(name, options):
    generator = getattr(pooling_nd_kernel, name)
    source = generator.generate(3)
    with testing.patch(f"{MODULE}.{name}._generate", **options) as generate:
        assert generator.generate(3) is generator.generate(3)
    generate.assert_called_once_with(3)
    assert generator.generate(3) is source
    assert [type(part) for part in source] == [str] * 4


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
def test_the_generated_source_is_what_runs(at):
    in_params, out_params, operation, name = pooling_nd_kernel.PoolingNDKernelForward.generate(1)
    changed = in_params, out_params, operation + " y[0] = 7;", name
    with at.active(), testing.patch(f"{MODULE}.PoolingNDKernelForward._generate", wraps=None, return_value=changed):
        assert at.fetch(F.max_pooling_1d(at.send(numpy.ones((1, 1, 2), "float32")), 2)).item() == 7


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("use_cudnn", ["always", "auto", "never"])
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("function", [F.max_pooling_nd, F.average_pooling_nd])
def test_entry_points(function, ndim, use_cudnn, deterministic):
    x = dynchain.Variable(dynchain.cuda.to_gpu(numpy.ones((2, 3, *[4] * ndim), "float32")))
    with (
        dynchain.using_config("cudnn_deterministic", deterministic),
        testing.patch("cupy.cudnn.pooling_forward") as forward,
        testing.patch("cupy.cudnn.pooling_backward") as backward,
        testing.patch("cupy.cuda.cudnn.poolingForward") as library_forward,
        testing.patch("cupy.cuda.cudnn.poolingBackward") as library_backward,
    ):
        with dynchain.using_config("use_cudnn", use_cudnn):
            y = function(x, 3, 2, 1)
        with dynchain.using_config("use_cudnn", "always" if use_cudnn == "never" else "never"):
            F.sum(y).backward()
    calls = [entry.call_count for entry in (forward, backward, library_forward, library_backward)]
    assert calls == [int(use_cudnn != "never" and ndim in (2, 3))] * 4


@pytest.mark.gpu
@pytest.mark.cudnn
def test_cudnn_declines_to_return_indices():
    with testing.record_routes() as routes:
        F.max_pooling_2d(dynchain.cuda.to_gpu(numpy.ones((1, 1, 4, 4), "float32")), 2, return_indices=True)
    assert routes[0].route == "kernel"
    assert "indices" in routes[0].declined["cudnn"]
