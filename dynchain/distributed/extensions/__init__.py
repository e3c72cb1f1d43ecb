"""Trainer extensions that involve all ranks. Add them on every rank, with the same trigger."""

from dynchain.distributed.extensions._checkpoints import create_multi_node_checkpointer, multi_node_snapshot
from dynchain.distributed.extensions._evaluators import GenericMultiNodeEvaluator, create_multi_node_evaluator
from dynchain.distributed.extensions._means import (
    AllreducePersistent,
    MultiNodeEarlyStoppingTrigger,
    ObservationAggregator,
)

__all__ = [
    "AllreducePersistent",
    "GenericMultiNodeEvaluator",
    "MultiNodeEarlyStoppingTrigger",
    "ObservationAggregator",
    "create_multi_node_checkpointer",
    "create_multi_node_evaluator",
    "multi_node_snapshot",
]
