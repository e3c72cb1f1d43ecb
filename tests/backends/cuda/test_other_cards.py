"""The kernels build for the oldest card that the installed NVRTC knows, as well as for the tests' sm_90."""

import pytest

import dynchain
from dynchain._cli import _check
from dynchain.backends.cuda.runtime import binaries, kernel
from tests.host import nvrtc
from tests.host.runner import kernels_on_host

pytestmark = pytest.mark.host_kernels


def sources_of(family, dtype, mocker):
    """Nothing is launched. Each launch is seen, since a kernel that was built before would not be built again."""
    sources = set()
    mocker.patch.object(kernel.Kernel, "launch", lambda self, *_: sources.add(self._module.source_of(self._name)))
    with kernels_on_host():
        _check._results(family, dynchain.get_device("cpu"), dynchain.get_dtype(dtype))
    return sources


def errors_on_the_oldest_card(source):
    return nvrtc.errors(source, [*binaries.OPTIONS, "--minimal", "-arch=sm_{oldest}"])


@pytest.mark.parametrize("family", ["activation", "pooling", "layer norm", "cross entropy"])
def test_bfloat16_kernels_build_without_its_instructions(family, mocker):
    sources = sources_of(family, "bfloat16", mocker)
    assert sources and not any(map(errors_on_the_oldest_card, sources))


def test_a_later_cards_instruction_is_found():
    source = 'extern "C" __global__ void f(float* x) { asm("max.NaN.f32 %0, %0, %0;" : "+f"(*x)); }'
    assert "sm_80" in errors_on_the_oldest_card(source)
