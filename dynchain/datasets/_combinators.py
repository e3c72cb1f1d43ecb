"""Datasets made of other datasets."""

from collections.abc import Callable, Mapping
from typing import Any

from dynchain.dataset._interfaces import DatasetMixin


def _common_length(operation: str, datasets: Mapping[Any, Any]) -> int:
    lengths = {key: len(dataset) for key, dataset in datasets.items()}
    if not lengths:
        raise ValueError(f"{operation} needs at least one dataset")
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{operation}: the datasets differ in length: {lengths}")
    return next(iter(lengths.values()))


class TupleDataset:
    """Example i is the tuple of the i-th examples of `datasets`, which have one length."""

    def __init__(self, *datasets: Any) -> None:
        self._length = _common_length("TupleDataset", dict(enumerate(datasets)))
        self._datasets = datasets

    def __getitem__(self, index: Any) -> Any:
        fields = [dataset[index] for dataset in self._datasets]
        return list(zip(*fields)) if isinstance(index, slice) else tuple(fields)

    def __len__(self) -> int:
        return self._length


class DictDataset:
    """Example i is the dictionary of the i-th examples of the named `datasets`, which have one length."""

    def __init__(self, **datasets: Any) -> None:
        self._length = _common_length("DictDataset", datasets)
        self._datasets = datasets

    def __getitem__(self, index: Any) -> Any:
        fields = {key: dataset[index] for key, dataset in self._datasets.items()}
        return [dict(zip(fields, row)) for row in zip(*fields.values())] if isinstance(index, slice) else fields

    def __len__(self) -> int:
        return self._length


class ConcatenatedDataset(DatasetMixin):
    """The examples of `datasets`, one dataset after another."""

    def __init__(self, *datasets: Any) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def get_example(self, i: int) -> Any:
        offset = i
        for dataset in self._datasets:
            if 0 <= offset < len(dataset):
                return dataset[offset]
            offset -= len(dataset)
        raise IndexError(f"index {i} is out of range for a dataset of {len(self)} examples")


class TransformDataset(DatasetMixin):
    """Example i is `transform(dataset[i])`, computed at each access."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def get_example(self, i: int) -> Any:
        return self._transform(self._dataset[i])
