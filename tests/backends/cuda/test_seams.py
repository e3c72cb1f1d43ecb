"""A graph gives the same results once its memsets are kernels, and its kernels start early."""

import re

import numpy
import pytest

import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen import small_product
from dynchain.backends.cuda.runtime import binaries, driver, graphs, kernel, seams
from tests.compiler import test_epilogues, test_prologues, test_slots
from tests.host import nvrtc
from tests.host.runner import kernels_on_host
from tests.places import Place


@pytest.mark.host_kernels
@pytest.mark.parametrize(("start", "size"), [(0, 64), (4, 4), (12, 5000), (16, 20)])
def test_the_fill_kernel_writes_its_bytes_alone(start, size):
    cells = numpy.full(1300, 7, "uint32")
    with kernels_on_host():
        seams.filler()(2, kernel.THREADS, cells.ctypes.data + start, size, 0x01020304)
    expected = numpy.full(1300, 7)
    expected[start // 4 : (start + size) // 4] = 0x01020304
    numpy.testing.assert_array_equal(cells, expected)


def test_a_kernel_that_may_load_early_does_not_start_early():
    waiting, other = (kernel.Module(f"KERNEL f(const float* {word} x) {{}}") for word in ("", "__restrict__"))
    assert waiting.source_of("f").endswith("{wait_for_the_kernel_before();}")
    assert not other.waits


@pytest.mark.host_kernels
def test_generated_kernels_wait_before_they_touch_memory(mocker):
    """Most of them place the wait themselves. Too late a one is a race, which a card would seldom show."""
    at, launch = Place("host_kernels"), mocker.spy(kernel.Kernel, "launch")
    x, thin, wide = (test_epilogues.whole_numbers(rows, 24) for rows in (6, 8, 40))

    def products(x, thin, wide):
        return F.linear(x, thin) * thin[:, 0], F.linear(x, wide) * wide[:, 0], F.sum(x * x[0], 0)

    mocker.patch.object(small_product, "runtime", mocker.Mock(multiprocessors=lambda: 132))
    test_epilogues.compiled(at, products, x, thin, wide, template=small_product)
    test_prologues.assert_exact(at, "float16", 140, 24, 72, 1, False)
    test_slots.assert_exact(at, "float32", (3, 11, 5), (4,), pad=7, dilate=3)
    kinds = "ThinProduct started", "SmallProduct started", "of_prologue", "of_opening", "(const Job job)"
    sources = {call.args[0]._module.source_of(call.args[0]._name) for call in launch.call_args_list}
    assert all(kind in "".join(sources) for kind in kinds)
    for source in [source for source in sources if any(kind in source for kind in kinds)]:
        ptx = nvrtc.ptx(source, [*binaries.OPTIONS, "-arch=compute_90a", "--minimal"])
        before, wait, _ = ptx.partition(".entry")[2].partition("griddepcontrol.wait")
        assert wait and ".global.nc" not in ptx
        assert not re.findall(r"\b(?:ld|st|atom|red)\.(?!param|local|shared)\S+|cp\.async|griddepcontrol", before)


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "size", "value"), [(0, 4, 0), (3, 1, 255), (5, 70001, 9), (256, 1 << 22, 1)])
def test_memsets_become_kernels(start, size, value):
    import cupy

    x, y = cupy.zeros((2, 5 << 20), "uint8")
    array_ops.add(x, 2, out=x), array_ops.add(x, x, out=y)
    with graphs.Capture(2) as capture:
        array_ops.add(x, 2, out=x)
        cupy.cuda.runtime.memsetAsync(x.data.ptr + start, value, size, cupy.cuda.get_current_stream().ptr)
        array_ops.add(x, x, out=y)
    assert {driver.kind_of(node) for node in driver.nodes_of(capture.graph.graph)} == {driver.KERNEL_NODE}
    capture.graph.launch()
    expected = numpy.full(len(x), 4, "uint8")
    expected[start : start + size] = value
    numpy.testing.assert_array_equal(y.get(), expected + expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 5000, 3 << 20])
def test_each_kernel_of_a_chain_sees_all_of_the_one_before(size):
    import cupy

    x, y = cupy.zeros((2, size), "int32")

    def there_and_back():
        array_ops.add(x[::-1], 1, out=y), array_ops.add(y[::-1], 1, out=x)

    there_and_back()
    with graphs.Capture(2) as capture:
        for _ in range(100):
            there_and_back()
    for _ in range(20):
        capture.graph.launch()
    assert (x.get() == 2 + 20 * 200).all()
