"""Kernels that are built ahead."""

import concurrent.futures
import os
import sys
from unittest import mock

import pytest

from dynchain.backends.cuda.runtime import binaries
from dynchain.backends.cuda.runtime.kernel import load


@mock.patch.object(binaries, "_kept_on_disk", lambda source, target, apart: source.encode())
def test_a_kernel_is_built_in_place_when_no_thread_can_be_started():
    binary = binaries.Binary("source", binaries.HOPPER_ALONE)
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
        binary.start()
    assert binary.code() == b"source"


@pytest.fixture
def build():
    pytest.importorskip("cuda.pathfinder")
    source, options = load("arrays/fill.cu").source_of("fill"), (*binaries.OPTIONS, "-arch=sm_80")
    return lambda addition="": binaries._compiled_apart(source + addition, options)


def test_a_build_in_another_process(build):
    assert (code := build()).startswith(b"\x7fELF") and b".text.fill" in code
    assert build("nonsense") == b""
    with mock.patch("sys.executable", "/usr/bin/application"), mock.patch("subprocess.run") as run:
        assert build() == b""
    assert not run.called


def test_a_build_ends_although_a_fork_holds_its_pipes_open(build):
    held, pipe = [], os.pipe

    def inherited():
        ends = pipe()
        held.extend(map(os.dup, ends))
        return ends

    with mock.patch("os.pipe", inherited), concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            assert pool.submit(build).result(60).startswith(b"\x7fELF")
        finally:
            while held:
                os.close(held.pop())


@pytest.mark.parametrize("script", ["echo Welcome; {}", "{} | head -c 1000"], ids=["added_to", "cut_short"])
def test_spoilt_output_is_not_taken_for_code(build, script, tmp_path):
    (wrapper := tmp_path / "python").write_text("#!/bin/sh\n" + script.format(f'"{sys.executable}" "$@"'))
    wrapper.chmod(0o700)
    with mock.patch("sys.executable", str(wrapper)):
        assert build() == b""
