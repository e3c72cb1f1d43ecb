"""Reserved addresses give their memory back, whenever their owner is dropped."""

import gc

import pytest

from dynchain.backends.cuda.runtime import graphs, reserved
from dynchain.backends.cuda.runtime.cupy_calls import runtime


@pytest.mark.gpu
def test_blocks_that_are_dropped_during_a_capture_do_not_spoil_it():
    gc.collect()
    before, blocks = reserved.bytes_in_use(), reserved.ReservedBlocks()
    assert blocks.keep_only([blocks.malloc(4 << 20).ptr]) == 4 << 20
    x = runtime.xp.ones(4, "f")
    with graphs.Capture() as capture:
        del blocks
        x.data.memset_async(0, x.nbytes)
    capture.graph.launch()
    assert not x.any() and reserved.bytes_in_use() == before
