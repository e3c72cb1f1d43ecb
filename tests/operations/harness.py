"""Running a record's case at a place, and comparing the results."""

import numpy
import pytest

import dynchain
from dynchain.utils._dtypes import as_dtype, is_floating
from tests.places import NUMPY
from tests.records import kit

RECORDS = {module: kit.records_of(module) for module in kit.modules()}
TOLERANCE = {"float64": 1e-9, "float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}


def parameters(kind="cases", differentiable=False):
    return [
        pytest.param(record, case, id=f"{module}-{record.name}-{index}")
        for module, records in RECORDS.items()
        for record in records
        for index, case in enumerate(getattr(record, kind))
        if record.differentiable or not differentiable
    ]


def assert_close(actual, expected, tolerance, what, slack=0):
    """Each element within `tolerance` of the expected one, relative to that element and to the array's scale."""
    assert len(actual) == len(expected), what
    for i, (a, b) in enumerate(zip(actual, expected)):
        a, b = numpy.asarray(a, float), numpy.asarray(b, float)
        assert a.shape == b.shape, f"{what} {i}"
        scale = numpy.abs(b[numpy.isfinite(b)]).max(initial=0.1)
        numpy.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale + slack, err_msg=f"{what} {i}")


def contiguous(array):
    return array


def with_gaps(array):
    """The same values in a view that is reversed, strided, and starts off any vector boundary."""
    xp = dynchain.backends.get_array_module(array)
    if array.ndim == 0:
        return array
    view = xp.zeros((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)[..., 1::2][::-1]
    view[...] = array
    return view


def misaligned(array):
    xp = dynchain.backends.get_array_module(array)
    view = xp.zeros(array.size + 1, array.dtype)[1:].reshape(array.shape)
    view[...] = array
    return view


def channels_last(array):
    """Also the transpose of a matrix."""
    xp = dynchain.backends.get_array_module(array)
    axis = min(array.ndim - 2, 1)
    return xp.moveaxis(xp.moveaxis(array, axis, -1).copy(), -1, axis) if array.ndim > 1 else array


def broadcast(array):
    """The same values, with a stride of 0 along each axis on which they do not vary."""
    xp, part = dynchain.backends.get_array_module(array), array
    host = dynchain.cuda.to_cpu(array)
    for axis in range(array.ndim if array.size else 0):
        first = (*[slice(None)] * axis, slice(1))
        part = part[first] if (host == host[first]).all() else part
    return xp.broadcast_to(part.copy(), array.shape)


class Run:
    """One case with its inputs, or `arrays` in their place, rounded to `dtype`. Results come back as NumPy arrays."""

    def __init__(self, record, case, dtype=None, place=NUMPY, layout=contiguous, compute_in=None, arrays=None):
        self.record, self.case, self.place, self.layout = record, case, place, layout
        self.rounding = as_dtype(dtype or record.dtypes[0])
        self.dtype = as_dtype(compute_in or self.rounding)
        self.tensors = case.tensors()
        drawn = zip(kit.draw(record, case) if arrays is None else arrays, self.tensors)
        self.given([a if tensor.fixed_dtype else self._rounded(a, self.dtype) for a, tensor in drawn])
        self.tolerance = TOLERANCE[self.rounding.name] * record.conditioning
        self._handed_out = []

    def given(self, arrays):
        """Use these very inputs."""
        self.arrays = arrays
        self.primals = [a for a, tensor in zip(arrays, self.tensors) if tensor.differentiable]
        return self

    def _rounded(self, array, dtype):
        return array.astype(self.rounding).astype(dtype)

    def send(self, array):
        sent = self.layout(self.place.send(array.copy()))
        self._handed_out.append((sent, array))
        return sent

    def variables(self, arrays):
        return [dynchain.Variable(self.send(array)) for array in arrays]

    def directions(self, like, key):
        return [self._rounded(d, x.dtype) for d, x in zip(kit.directions(like, key), like)]

    def call(self, *xs):
        """All outputs, given the differentiable inputs."""
        remaining = iter(xs)
        values = [next(remaining) if t.differentiable else self.send(a) for a, t in zip(self.arrays, self.tensors)]
        return [y for y in kit.flatten(self.case.call(self.record.function, values)) if y is not None]

    def call_differentiable(self, *xs):
        return [y for y in self.call(*xs) if isinstance(y, dynchain.Variable) and is_floating(y.dtype)]

    def fetch(self, values, like=None):
        """None, a zero gradient, becomes zeros like its entry of `like`."""
        like = values if like is None else like
        return [numpy.zeros(x.shape, x.dtype) if v is None else self.place.fetch(v) for v, x in zip(values, like)]

    def values(self, primals=None):
        return self.fetch(self.call(*self.variables(self.primals if primals is None else primals)))

    def reference(self):
        wide = [a.astype(float) if is_floating(a.dtype) else a.copy() for a in self.arrays]
        return [numpy.asarray(y) for y in kit.flatten(self.case.call(self.record.reference, wide)) if y is not None]

    def gradients(self, primals=None, gys=None):
        xs = self.variables(self.primals if primals is None else primals)
        ys = self.call_differentiable(*xs)
        gxs = dynchain.grad(ys, xs, self.variables(self.directions(ys, "gy") if gys is None else gys))
        assert all(gx is None or (gx.shape, gx.dtype) == (x.shape, x.dtype) for gx, x in zip(gxs, xs))
        return self.fetch(gxs, xs)

    def second_gradients(self):
        """The gradient of <gradients, v> with respect to the inputs, and then to the outputs' gradients."""
        xs = self.variables(self.primals)
        ys = self.call_differentiable(*xs)
        gys = self.variables(self.directions(ys, "gy"))
        gxs = dynchain.grad(ys, xs, gys, enable_double_backprop=True)
        pairs = [(gx, v) for gx, v in zip(gxs, self.variables(self.directions(xs, "v"))) if gx is not None]
        return self.fetch(dynchain.grad([gx for gx, _ in pairs], xs + gys, [v for _, v in pairs]), xs + gys)

    def tangents(self, function=None):
        primals, tangents = self.variables(self.primals), self.variables(self.directions(self.primals, "v"))
        return self.fetch(dynchain.jvp(function or self.call_differentiable, primals, tangents)[1])

    def assert_inputs_untouched(self):
        for sent, original in self._handed_out:
            assert self.place.fetch(sent).tobytes() == original.tobytes(), "an input or a gradient was overwritten"
