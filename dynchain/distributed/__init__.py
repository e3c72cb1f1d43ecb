"""Training on many GPUs and machines, with ChainerMN's API. Start one process for each GPU with `mpiexec`."""

from dynchain.distributed import (
    communicators,
    datasets,
    extensions,
    functions,
    global_except_hook,
    iterators,
    links,
    optimizers,
)
from dynchain.distributed.communicators import CommunicatorBase, create_communicator
from dynchain.distributed.datasets import DataSizeError, scatter_dataset, scatter_index
from dynchain.distributed.extensions import create_multi_node_checkpointer, create_multi_node_evaluator
from dynchain.distributed.links import MultiNodeChainList
from dynchain.distributed.optimizers import create_multi_node_optimizer

__all__ = [
    "CommunicatorBase",
    "DataSizeError",
    "MultiNodeChainList",
    "communicators",
    "create_communicator",
    "create_multi_node_checkpointer",
    "create_multi_node_evaluator",
    "create_multi_node_optimizer",
    "datasets",
    "extensions",
    "functions",
    "global_except_hook",
    "iterators",
    "links",
    "optimizers",
    "scatter_dataset",
    "scatter_index",
]
