"""Parts of a dataset, for validation and cross-validation."""

import warnings
from typing import Any

import numpy

from dynchain.dataset._interfaces import DatasetMixin, from_front
from dynchain.utils._checks import as_integer


class SubDataset(DatasetMixin):
    """A view of `dataset[start:finish]`, or of the examples whose indices are `order[start:finish]`."""

    def __init__(self, dataset: Any, start: int, finish: int, order: Any = None) -> None:
        if not 0 <= start <= finish <= len(dataset):
            raise ValueError(f"SubDataset: {start} to {finish} is no range within {len(dataset)} examples")
        if order is not None and len(order) != len(dataset):
            raise ValueError(f"SubDataset: order has {len(order)} indices, and the dataset {len(dataset)} examples")
        self._dataset, self._start, self._finish, self._order = dataset, start, finish, order
        self._size = finish - start

    def __len__(self) -> int:
        return self._size

    def get_example(self, i: int) -> Any:
        index = self._start + from_front(i, self._size)
        return self._dataset[index if self._order is None else self._order[index]]


def _permutation(dataset: Any, seed: int | None) -> numpy.ndarray:
    return numpy.random.RandomState(seed).permutation(len(dataset))


def split_dataset(dataset: Any, split_at: int, order: Any = None) -> tuple[SubDataset, SubDataset]:
    """The first `split_at` examples and the rest, after reordering by the indices `order`."""
    split_at = as_integer("split_dataset", "split_at", split_at)
    if not 0 <= split_at <= len(dataset):
        raise ValueError(f"split_dataset: split_at must be from 0 to {len(dataset)}, got {split_at}")
    return SubDataset(dataset, 0, split_at, order), SubDataset(dataset, split_at, len(dataset), order)


def split_dataset_random(dataset: Any, first_size: int, seed: int | None = None) -> tuple[SubDataset, SubDataset]:
    """`first_size` random examples and the rest. Without `seed` the split differs in every run, resumed ones too."""
    return split_dataset(dataset, first_size, _permutation(dataset, seed))


def split_dataset_n(dataset: Any, n: int, order: Any = None) -> list[SubDataset]:
    """`n` parts of `len(dataset) // n` examples each. The remainder is left out."""
    size = len(dataset) // n
    return [SubDataset(dataset, size * part, size * (part + 1), order) for part in range(n)]


def split_dataset_n_random(dataset: Any, n: int, seed: int | None = None) -> list[SubDataset]:
    """`split_dataset_n` in a random order."""
    return split_dataset_n(dataset, n, _permutation(dataset, seed))


def get_cross_validation_datasets(
    dataset: Any, n_folds: int | None = None, order: Any = None, *, n_fold: int | None = None
) -> list[tuple[SubDataset, SubDataset]]:
    """`n_folds` pairs (training set, validation set), whose validation sets share out the examples."""
    if n_fold is not None:
        warnings.warn("n_fold is the old name of n_folds", DeprecationWarning, stacklevel=2)
        n_folds = n_fold
    n_folds = as_integer("get_cross_validation_datasets", "n_folds", n_folds)
    if n_folds < 1:
        raise ValueError(f"get_cross_validation_datasets: n_folds must be at least 1, got {n_folds}")
    size = len(dataset)
    order = numpy.arange(size) if order is None else numpy.array(order)
    pairs = []
    for fold in reversed(range(n_folds)):
        start, finish = size * fold // n_folds, size * (fold + 1) // n_folds
        pairs.append(split_dataset(dataset, size - (finish - start), numpy.roll(order, -finish)))
    return pairs


def get_cross_validation_datasets_random(
    dataset: Any, n_folds: int, seed: int | None = None, **kwargs: Any
) -> list[tuple[SubDataset, SubDataset]]:
    """`get_cross_validation_datasets` in a random order."""
    return get_cross_validation_datasets(dataset, n_folds, _permutation(dataset, seed), **kwargs)
