"""Eager work that recurs on the same memory is replayed, and still reads its arrays' present values."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.cuda import _repeats
from tests.operations.harness import assert_close

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


@pytest.fixture
def pool(mocker):
    """A memory pool of the test's own, whose addresses recur."""
    mocker.patch.object(_repeats, "_seen", _repeats._Seen())
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool


@pytest.mark.parametrize("autocast", [None, "float16"])
@pytest.mark.parametrize("rows", [5, 9000])
def test_a_linear_layer(pool, autocast, rows):
    def step():
        with dynchain.autocast(autocast):
            y = F.linear(*inputs)
        return [value.array.get() for value in (y, *dynchain.grad([y], inputs, [y]))]

    arrays = [numpy.random.uniform(-0.1, 0.1, shape).astype("f") for shape in ((rows, 24), (16, 24), 16)]
    inputs = [dynchain.Variable(cupy.asarray(array)) for array in arrays]
    for _ in range(40):
        for array, variable in zip(arrays, inputs):
            array *= -0.98
            variable.array.set(array)
        x, W, b = (array.astype(float) for array in arrays)
        y = x @ W.T + b
        assert_close(step(), [y, y @ W, y.T @ x, y.sum(0)], 5e-3 if autocast else 1e-4, "result")
    assert {key[0].__name__ for (_, key), replay in _repeats._seen.graphs.items() if replay} == {
        "_forward",
        "_backward",
    }


def test_memory_that_was_freed_and_came_back(pool):
    def clear(address):
        calls.append(address)
        cupy.cuda.runtime.memsetAsync(address, 0, 1 << 22, cupy.cuda.get_current_stream().ptr)

    calls = []
    for _ in range(3):
        x = cupy.empty(1 << 20, "f")
        for _ in range(12):
            x.fill(1)
            _repeats.run((x.data.ptr,), [x.data.ptr], clear, x.data.ptr)
            assert not x.get().any()
        del x
        pool.free_all_blocks()
    assert len(calls) < 3 * 12
