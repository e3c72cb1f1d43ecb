"""The interfaces of datasets and iterators, batch converters, and the download cache."""

from dynchain.dataset import tabular
from dynchain.dataset._async_transfer import ConcatWithAsyncTransfer
from dynchain.dataset._convert import Converter, concat_examples, converter, to_device
from dynchain.dataset._download import (
    cache_or_load_file,
    cached_download,
    get_dataset_directory,
    get_dataset_root,
    set_dataset_root,
)
from dynchain.dataset._interfaces import DatasetMixin, Iterator
from dynchain.dataset.tabular._dataset import TabularDataset

__all__ = [
    "ConcatWithAsyncTransfer",
    "Converter",
    "DatasetMixin",
    "Iterator",
    "TabularDataset",
    "cache_or_load_file",
    "cached_download",
    "concat_examples",
    "converter",
    "get_dataset_directory",
    "get_dataset_root",
    "set_dataset_root",
    "tabular",
    "to_device",
]
