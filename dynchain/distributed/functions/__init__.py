"""Differentiable communication, for a model that is spread over ranks."""

from dynchain.distributed.functions._exchange import (
    allgather,
    alltoall,
    bcast,
    gather,
    pseudo_connect,
    recv,
    scatter,
    send,
)

__all__ = ["allgather", "alltoall", "bcast", "gather", "pseudo_connect", "recv", "scatter", "send"]
