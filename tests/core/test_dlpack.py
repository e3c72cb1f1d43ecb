import gc

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain import from_dlpack
from dynchain.utils._dtypes import as_dtype

torch = pytest.importorskip("torch")
DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "uint16", "bool"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def values(variable):
    return dynchain.cuda.to_cpu(variable.array).astype(float)


def address(array):
    return array.ctypes.data if isinstance(array, numpy.ndarray) else array.data.ptr


@pytest.mark.parametrize("dtype", DTYPES)
def test_memory_is_shared_both_ways(where, dtype):
    tensor = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype)).to(where)[1:, ::2].T
    x = from_dlpack(tensor)
    assert (x.dtype, x.shape, address(x.array)) == (as_dtype(dtype), (3, 3), tensor.data_ptr())
    numpy.testing.assert_array_equal(values(x), tensor.cpu().double())
    back = torch.from_dlpack(x)
    assert (back.dtype, back.stride(), back.data_ptr()) == (tensor.dtype, tensor.stride(), tensor.data_ptr())


def test_writes_show_and_memory_outlives_its_first_owner(where):
    tensor = torch.zeros(1000, device=where)
    x = from_dlpack(tensor)
    tensor += 1
    x.array += 2
    assert tensor[5].item() == 3
    y = torch.from_dlpack(x * x)
    del tensor
    gc.collect()
    torch.zeros(1000, device=where)
    F.sum(x * x).backward()
    assert (torch.from_dlpack(x.grad_var) == 6).all() and (y == 9).all()


def test_views_that_operations_give(where):
    tensor = torch.arange(6.0, device=where).reshape(2, 3)
    x = from_dlpack(tensor, requires_grad=False)
    assert not x.requires_grad
    assert torch.equal(torch.from_dlpack(F.flip(x, 1)), tensor.flip(1))
    assert torch.equal(torch.from_dlpack(F.broadcast_to(x, (2, 2, 3))), tensor.expand(2, 2, 3))
    assert torch.from_dlpack(x[1, 2]).item() == 5
    assert from_dlpack(tensor[:0]).shape == (0, 3)
    with pytest.raises(BufferError, match="negative strides"):
        F.flip(x, 1).__dlpack__(copy=False)


def test_numpy_and_cupy_take_a_variable(where):
    x = from_dlpack(torch.ones(3, device=where))
    assert address(x.xp.asarray(x)) == address(x.xp.from_dlpack(x)) == address(from_dlpack(x).array) == address(x.array)


def test_bad_input():
    with pytest.raises(TypeError, match="list"):
        from_dlpack([1.0])
    with pytest.raises(BufferError, match="detach"):
        from_dlpack(torch.ones(2, requires_grad=True))
