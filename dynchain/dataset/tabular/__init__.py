"""Datasets with named columns, which can be sliced, joined and transformed without reading them."""

from dynchain.dataset.tabular._dataset import DelegateDataset
from dynchain.dataset.tabular._from_data import from_data

__all__ = ["DelegateDataset", "from_data"]
