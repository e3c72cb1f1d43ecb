"""What a dataset and an iterator must offer."""

from typing import Any, Self

import numpy


class DatasetMixin:
    """Base of datasets: define `__len__` and `get_example`, and get indexing by slices, lists, arrays and masks."""

    def __getitem__(self, index: Any) -> Any:
        index = by_position(index)
        if isinstance(index, slice):
            index = range(*index.indices(len(self)))
        elif not (isinstance(index, list) or (isinstance(index, numpy.ndarray) and index.ndim)):
            return self.get_example(index)
        elif is_mask(index):
            if len(index) != len(self):
                raise IndexError(f"a mask of {len(index)} booleans does not fit a dataset of {len(self)} examples")
            index = numpy.flatnonzero(index).tolist()
        return [self.get_example(i) for i in index]

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def get_example(self, i: Any) -> Any:
        """The example at index `i`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_example")


def is_mask(indices: Any) -> bool:
    """Whether they are booleans, which as indices would all mean the first two examples."""
    return len(indices) > 0 and isinstance(indices[0], bool | numpy.bool_)


def from_front(index: int, length: int) -> int:
    """`index` counted from the front of a dataset of `length` examples."""
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for a dataset of {length} examples")
    return index + length if index < 0 else index


def by_position(data: Any) -> Any:
    """`data`, such that `data[i]` is its i-th row. pandas would look for the label i."""
    return data.to_numpy() if hasattr(type(data), "iloc") else data


class Iterator:
    """Base of iterators over minibatches: define `__next__`.

    The Trainer also reads `epoch`, `epoch_detail`, `previous_epoch_detail` and `is_new_epoch`.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __next__")

    def next(self) -> Any:
        """The next minibatch."""
        return self.__next__()

    def finalize(self) -> None:
        """Release workers and other resources. Calling it again does no harm."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def serialize(self, serializer: Any) -> None:
        """Save or load the position."""
