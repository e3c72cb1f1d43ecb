"""Iterators that give all ranks the same examples, for model parallelism."""

from dynchain.distributed.iterators._shared import create_multi_node_iterator, create_synchronized_iterator

__all__ = ["create_multi_node_iterator", "create_synchronized_iterator"]
