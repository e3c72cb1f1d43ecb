"""Parts of a dataset, for validation and cross-validation."""

import secrets
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy

from dynchain.dataset._interfaces import DatasetMixin, by_position, from_front, is_mask
from dynchain.utils._checks import as_integer

T = TypeVar("T")


def _permutation(size: int, seed: Any) -> numpy.ndarray:
    return numpy.random.RandomState(seed).permutation(size)


class UnseededSplit:
    """What the parts of a split without a seed share, so that a snapshot can give them its run's examples."""

    def __init__(self, seed: int, orders: list[numpy.ndarray]) -> None:
        self.seed, self._orders, self.was_read = seed, orders, False

    def redraw(self, seed: int) -> None:
        """Unless an example has been read: the program may have kept it, or computed statistics from it."""
        if seed != self.seed and not self.was_read:
            size = len(self._orders[0])
            replacement = _permutation(size, seed)[numpy.argsort(_permutation(size, self.seed))]
            for order in self._orders:
                order[:] = replacement[order]
            self.seed = seed


class SubDataset(DatasetMixin):
    """A view of `dataset[start:finish]`, or of the examples whose indices are `order[start:finish]`."""

    _split: UnseededSplit | None = None

    def __init__(self, dataset: Any, start: int, finish: int, order: Any = None) -> None:
        if not 0 <= start <= finish <= len(dataset):
            raise ValueError(f"SubDataset: {start} to {finish} is no range within {len(dataset)} examples")
        if order is not None and len(order) != len(dataset):
            raise ValueError(f"SubDataset: order has {len(order)} indices, and the dataset {len(dataset)} examples")
        if order is not None and is_mask(by_position(order)):
            raise TypeError("SubDataset: order must be indices, got booleans; numpy.argsort makes indices of a mask")
        self._dataset, self._start, self._finish, self._order = by_position(dataset), start, finish, by_position(order)
        self._size = finish - start

    def __len__(self) -> int:
        return self._size

    def get_example(self, i: int) -> Any:
        index = self._start + from_front(i, self._size)
        if self._split is not None:
            self._split.was_read = True
        return self._dataset[index if self._order is None else self._order[index]]


def _subsets(nested: Any) -> list[SubDataset]:
    return [nested] if isinstance(nested, SubDataset) else [subset for part in nested for subset in _subsets(part)]


def new_seed() -> int:
    return secrets.randbits(32)


def in_random_order(dataset: Any, seed: int | None, split: Callable[[numpy.ndarray], T], drawn: int | None = None) -> T:
    """`split(order)`, which makes SubDatasets. Where there is no `seed`, `drawn` or a new one stands in."""
    if seed is not None:
        return split(_permutation(len(dataset), seed))
    drawn = new_seed() if drawn is None else drawn
    result = split(_permutation(len(dataset), drawn))
    subsets = _subsets(result)
    shared = UnseededSplit(drawn, list({id(subset._order): subset._order for subset in subsets}.values()))
    for subset in subsets:
        subset._split = shared
    return result


def split_dataset(dataset: Any, split_at: int, order: Any = None) -> tuple[SubDataset, SubDataset]:
    """The first `split_at` examples and the rest, after reordering by the indices `order`."""
    split_at = as_integer("split_dataset", "split_at", split_at)
    if not 0 <= split_at <= len(dataset):
        raise ValueError(f"split_dataset: split_at must be from 0 to {len(dataset)}, got {split_at}")
    return SubDataset(dataset, 0, split_at, order), SubDataset(dataset, split_at, len(dataset), order)


def split_dataset_random(dataset: Any, first_size: int, seed: int | None = None) -> tuple[SubDataset, SubDataset]:
    """`first_size` random examples and the rest. Without `seed`, each new run has another split."""
    return in_random_order(dataset, seed, lambda order: split_dataset(dataset, first_size, order))


def split_dataset_n(dataset: Any, n: int, order: Any = None) -> list[SubDataset]:
    """`n` parts of `len(dataset) // n` examples each. The remainder is left out."""
    size = len(dataset) // n
    return [SubDataset(dataset, size * part, size * (part + 1), order) for part in range(n)]


def split_dataset_n_random(dataset: Any, n: int, seed: int | None = None) -> list[SubDataset]:
    """`split_dataset_n` in a random order."""
    return in_random_order(dataset, seed, lambda order: split_dataset_n(dataset, n, order))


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
    return in_random_order(
        dataset, seed, lambda order: get_cross_validation_datasets(dataset, n_folds, order, **kwargs)
    )
