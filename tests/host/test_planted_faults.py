"""A planted fault for each of the tier's checks. A sanitizer's report ends the process, so those have their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from dynchain.backends.cuda.runtime.kernel import Module
from tests.host.runner import KernelError, compile_with_nvrtc, kernels_on_host

PROGRAM = """
import sys, numpy
from dynchain.backends.cuda.runtime.kernel import Module
from tests.host.runner import kernels_on_host

with kernels_on_host():
    Module("KERNEL faulty(float* x, int n) { %s }" % sys.argv[1]).faulty(1, 1, numpy.empty(1000, "f"), 1000)
"""
NEEDS_ASAN = pytest.mark.skipif(
    "libasan" not in os.environ.get("LD_PRELOAD", ""), reason="`make test` preloads libasan"
)


@pytest.mark.host_kernels
@pytest.mark.parametrize(
    ("body", "report"),
    [
        pytest.param("x[n] = 0;", "heap-buffer-overflow", marks=NEEDS_ASAN),
        pytest.param("__shared__ float s[1000]; float* p = s; p[n] = 0;", "global-buffer-overflow", marks=NEEDS_ASAN),
        ("x[0] = load<4>(x + 1)[0];", "misaligned"),
        ("x[0] = n * n * n * n;", "signed integer overflow"),
    ],
)
def test_a_fault_is_reported(body, report):
    command = [sys.executable, "-c", PROGRAM, body]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode and report in done.stderr, done.stderr


def _module(body):
    return Module(f"KERNEL faulty(float* x) {{ {body} }}")


@pytest.mark.host_kernels
@pytest.mark.parametrize(
    "body",
    [
        "x[0] = undeclared;",
        'asm volatile("no.such.instruction %0;" : "=f"(x[0]));',
        "__shared__ float s[13000]; s[int(x[1])] = x[2]; __syncthreads(); x[0] = s[int(x[3])];",
    ],
)
def test_what_no_card_could_load_is_refused(body):
    with pytest.raises(KernelError, match="NVRTC refused"):
        compile_with_nvrtc(_module(body).source)


@pytest.mark.host_kernels
def test_threads_meet_at_barriers_even_after_a_deadlock():
    def reversed_with(barrier):
        x = numpy.arange(128, dtype="f")
        body = "__shared__ float s[64]; x += blockIdx.x * 64; int i = threadIdx.x; __syncthreads(); s[i] = x[i];"
        _module(f"{body} {barrier} x[i] = s[63 - i];").faulty(2, 64, x)
        return numpy.array_equal(x.reshape(2, 64), numpy.arange(128).reshape(2, 64)[:, ::-1])

    with kernels_on_host():
        with pytest.raises(KernelError, match="forever"):
            reversed_with("if (i) __syncthreads(); else __syncwarp();")
        assert reversed_with("__syncthreads();")
        assert not reversed_with("")
