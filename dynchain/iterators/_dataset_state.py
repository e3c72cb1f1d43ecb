"""What a snapshot holds of a dataset: enough to go on with the same split and draws, and to notice other data."""

import os
import warnings
import zlib
from typing import Any

import numpy

from dynchain.core.saved_state import is_loading, serialize_json
from dynchain.datasets._splits import SubDataset
from dynchain.iterators._generators import generators_of, serialize_generator
from dynchain.iterators._reachable import reachable

_ELEMENTS, _ITEMS, _DEPTH = 64, 8, 4


def _spread(length: int, count: int) -> list[int]:
    return [(length - 1) * step // (count - 1) for step in range(count)] if length > count else list(range(length))


def _fingerprint(data: Any, depth: int = _DEPTH) -> int:
    """A checksum of a few of the values in memory. No example is loaded, as that might draw random numbers."""
    if isinstance(data, numpy.ndarray):
        data = data.flat[_spread(data.size, _ELEMENTS)].tolist()
        return zlib.crc32(repr([_fingerprint(value, depth - 1) for value in data]).encode())
    if isinstance(data, int | float | numpy.integer | numpy.floating):
        # Another machine may compute other last digits.
        return zlib.crc32(f"{data:{'d' if isinstance(data, int | numpy.integer) else '.2g'}}".encode())
    if isinstance(data, str | os.PathLike):
        return zlib.crc32(ascii(os.path.basename(data)).encode())
    if type(data) in (list, tuple, range, dict) and depth > 0:
        items = list(data.values()) if type(data) is dict else data
        parts = [_fingerprint(items[i], depth - 1) for i in _spread(len(items), _ITEMS)]
    elif type(data).__module__.startswith("dynchain.datasets."):
        parts = [_fingerprint(vars(data).get(name)) for name in ("_dataset", "_datasets", "_paths", "_pairs")]
    else:
        return 0
    return zlib.crc32(repr(parts).encode())


class DatasetState:
    def __init__(self, dataset: Any) -> None:
        self.generators = generators_of(dataset)
        subsets = [each for each in reachable(dataset, SubDataset) if getattr(each, "_order", None) is not None]
        self._orders = [each._order for each in subsets]
        self.splits = list(dict.fromkeys(each._split for each in subsets if each._split is not None))
        self._values = _fingerprint(dataset)
        self.before_prefetch: dict[int, Any] = {}
        """While a thread is loading ahead, the state to save of each generator."""

    def serialize_generators(self, serializer: Any) -> None:
        for number, generator in enumerate(self.generators):
            key = f"dataset_generator_{number}_{type(generator).__name__}"
            serialize_generator(serializer, key, generator, self.before_prefetch.get(number))

    def serialize(self, serializer: Any) -> None:
        self.serialize_generators(serializer)
        loading, own_seeds = is_loading(serializer), [split.seed for split in self.splits]
        seeds = serialize_json(serializer, "split_seeds", None if loading else own_seeds)
        if loading and seeds is None and self.splits:
            message = "The file does not say how its run split the data, and this program splits it without a seed."
            warnings.warn(f"{message} Validation examples may have been trained on.", stacklevel=2)
        for split, seed in zip(self.splits, seeds if loading and isinstance(seeds, list) else ()):
            split.redraw(seed)
        own = {"values": self._values, "order": _fingerprint(self._orders) if self._orders else None}
        saved = own | serialize_json(serializer, "dataset_fingerprint", own)
        if None not in (saved["order"], own["order"]) and saved["order"] != own["order"]:
            advice = f"Pass seed={', '.join(map(str, seeds))} to the split" if seeds else "Use that run's seed or order"
            raise ValueError(
                f"the data is split differently than in the saved run, which trained on other examples. {advice}"
            )
        if saved != own:
            message = "The dataset is not that of the saved run. If it is split or shuffled at random, seed that."
            warnings.warn(message, stacklevel=2)
