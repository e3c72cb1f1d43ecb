"""The depthwise kernels, against NumPy's matrix products in float64."""

from unittest import mock

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynchain.backends.cuda.ops.convolution import depthwise
from dynchain.utils._dtypes import as_dtype
from dynchain.utils._geometry import Window
from tests.functions.test_convolution import products, uniform
from tests.operations.harness import TOLERANCE, assert_close, channels_last, contiguous, with_gaps
from tests.places import KERNEL_PLACES, NUMPY, WIDE_SWEEP_PLACES
from tests.records.convolution import windows_in

OWN_KERNELS = [at for at in KERNEL_PLACES if at.id != "cudnn"]


def check(at, layout, dtype, shape, ksize, stride=1, pad=0, dilate=1, cover_all=False, edit=lambda x: None):
    each = {"stride": stride, "pad": pad, "dilate": dilate}
    options = {name: tuple(numpy.broadcast_to(value, len(ksize)).tolist()) for name, value in each.items()}
    options["cover_all"] = cover_all
    shapes = shape, (shape[1], 1, *ksize), (*shape[:2], *windows_in(shape[2:], ksize, **options))
    arrays = [uniform(*shape, dtype=as_dtype(dtype)) for shape in shapes]
    edit(arrays[0])
    expected = [x.array for x in products(NUMPY, *[x.astype(float) for x in arrays], groups=shape[1], **options)]
    with at.active():
        actual = list(map(at.fetch, products(at, *arrays, layout, groups=shape[1], **options)))
        again = map(at.fetch, products(at, *arrays, layout, groups=shape[1], **options))
        assert [x.tobytes() for x in actual] == [x.tobytes() for x in again]
    assert_close(actual, expected, TOLERANCE[dtype], "product")


CASES = {
    "whole strips": (channels_last, "bfloat16", (3, 40, 30, 14), (7, 7), 1, 3),
    "vectors and a stride": (channels_last, "float16", (3, 48, 30, 30), (3, 3), 2, 1),
    "planes, padded beyond the filter": (contiguous, "float32", (2, 5, 11, 20), (2, 5), (3, 1), (5, 2)),
    "dilated": (channels_last, "bfloat16", (2, 12, 13, 17), (5, 3), 1, (6, 1), (3, 2)),
    "too large for registers": (channels_last, "float32", (2, 3, 12, 21), (13, 37), (1, 2), (6, 18)),
    "one axis": (channels_last, "float64", (5, 6, 45), (4,), 1, 3),
    "three axes": (channels_last, "float16", (2, 8, 5, 9, 9), (2, 1, 2), (1, 2, 2), 1),
}


@pytest.mark.parametrize("at", OWN_KERNELS)
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_tile(case, at):
    check(at, *CASES[case])


@pytest.mark.parametrize("at", OWN_KERNELS)
@given(batch=st.integers(1, 9), height=st.integers(1, 40), multiprocessors=st.sampled_from([1, 3, 200]))
def test_bands_of_any_height(at, batch, height, multiprocessors):
    plan = depthwise._cached_plan
    with mock.patch.object(depthwise, "_cached_plan", lambda *arguments: plan(*arguments[:-1], multiprocessors)):
        check(at, channels_last, "float16", (batch, 48, height, 30), (3, 3), 2, 1)


@pytest.mark.parametrize("at", OWN_KERNELS)
def test_a_nan_that_no_window_covers_reaches_nothing(at):
    def spoil(x):
        x[:, :, -1] = x[..., -1] = numpy.nan

    check(at, channels_last, "float32", (2, 4, 8, 12), (3, 3), 2, edit=spoil)


@pytest.mark.parametrize("at", [at for at in WIDE_SWEEP_PLACES if at in OWN_KERNELS])
@given(data=st.data())
def test_any_geometry(at, data):
    def among(*values):
        return data.draw(st.sampled_from(values))

    ksize = [among(2, 3, 5, 7, 9, 13, 35) for _ in range(among(1, 2, 2))]
    stride = [among(1, 1, 2, 3, 4) for _ in ksize]
    dilate = [among(1, 1, 2, 5) if step == 1 else 1 for step in stride]
    pad = [data.draw(st.integers(0, k + 3)) for k in ksize]
    size = [max((k - 1) * d - 2 * p, 0) + data.draw(st.integers(1, 30)) for k, d, p in zip(ksize, dilate, pad)]
    layout, dtype = among(channels_last, contiguous, with_gaps), among(*TOLERANCE)
    check(at, layout, dtype, (among(1, 3), among(2, 3, 40), *size), ksize, stride, pad, dilate, among(False, True))


@pytest.mark.parametrize(("batch", "index"), [(64, "int"), (8000, "Index")])
def test_offsets_that_outgrow_32_bits_get_64(batch, index):
    layout = (batch, 96, 56, 56), (602112, 2, 10752, 192)
    window = Window((56, 56), (56, 56), (7, 7), (1, 1), (3, 3), (1, 1))
    for makes in "yW":
        source = depthwise._cached_plan(
            makes, window, (layout, layout), numpy.dtype("float16"), 16, depthwise.Filling(), 132
        ).kernel._module.source
        assert f"using I = {index};" in source
