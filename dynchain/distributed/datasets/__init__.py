"""Sharing a dataset out among the ranks."""

from dynchain.distributed.datasets._scatter import (
    DataSizeError,
    create_empty_dataset,
    get_epoch_trigger,
    get_n_iterations_for_one_epoch,
    scatter_dataset,
    scatter_index,
)

__all__ = [
    "DataSizeError",
    "create_empty_dataset",
    "get_epoch_trigger",
    "get_n_iterations_for_one_epoch",
    "scatter_dataset",
    "scatter_index",
]
