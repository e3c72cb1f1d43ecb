"""The groups of processes that exchange arrays and objects."""

from dynchain.distributed.communicators._communicator import CommunicatorBase
from dynchain.distributed.communicators._kinds import (
    DummyCommunicator,
    FlatCommunicator,
    MpiCommunicatorBase,
    NaiveCommunicator,
    NonCudaAwareCommunicator,
    PureNcclCommunicator,
    create_communicator,
)

__all__ = [
    "CommunicatorBase",
    "DummyCommunicator",
    "FlatCommunicator",
    "MpiCommunicatorBase",
    "NaiveCommunicator",
    "NonCudaAwareCommunicator",
    "PureNcclCommunicator",
    "create_communicator",
]
