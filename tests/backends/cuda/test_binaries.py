"""Kernels that are built ahead."""

from unittest import mock

from dynchain.backends.cuda.runtime import binaries


@mock.patch.object(binaries, "_kept_on_disk", lambda source, target, apart: source.encode())
def test_a_kernel_is_built_in_place_when_no_thread_can_be_started():
    binary = binaries.Binary("source", binaries.HOPPER_ALONE)
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
        binary.start()
    assert binary.code() == b"source"
