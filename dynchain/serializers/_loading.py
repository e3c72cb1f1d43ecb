"""What loading is in every format: check an entry before reading it, and take everything back on failure."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, Self

import numpy

from dynchain.backends.devices import copyto, is_array
from dynchain.core.serializer import Deserializer
from dynchain.serializers._saving import as_serializable
from dynchain.serializers._transaction import Transaction
from dynchain.utils._dtypes import Shape, as_dtype, float32, is_bfloat16, is_floating

_LARGEST_EXPANSION = 1100  # Deflate cannot pack more than 1032 bytes into one.
_ALWAYS_PLAUSIBLE = 1 << 20
_NAMES_SHOWN = 8

RUN_KEY = "_run"
"""The entry in which a snapshot, even one of a model alone, says which run wrote it."""
REPLICAS = "_replicas/"
"""The folder in which a snapshot of several ranks has what the others do not share with its writer."""


class Entry(NamedTuple):
    """What a file says of one array, and how to read it."""

    shape: Shape
    dtype: numpy.dtype
    read: Callable[[], numpy.ndarray]
    was_bfloat16: bool = False
    """npz and HDF5 have no bfloat16, so they hold float32 and this mark."""


class Source:
    """A file's contents. The methods may raise anything on a corrupt file."""

    name: str

    def all_keys(self) -> Iterable[str]:
        raise NotImplementedError

    def has(self, key: str) -> bool:
        raise NotImplementedError

    def entry(self, key: str) -> Entry | None:
        """None stands for a saved None."""
        raise NotImplementedError


def require_plausible(size: int, stored_size: int) -> None:
    """Refuse to allocate `size` bytes for what occupies `stored_size` in the file."""
    if size > max(_ALWAYS_PLAUSIBLE, _LARGEST_EXPANSION * stored_size):
        raise ValueError(f"it declares {size} bytes, which the {stored_size} bytes stored cannot hold")
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(f"it declares {size} bytes, more than this machine's memory")


def name_of(file: Any) -> str:
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else f"<{type(file).__name__}>"


def reading(file: Any) -> contextlib.AbstractContextManager[BinaryIO]:
    return contextlib.nullcontext(file) if hasattr(file, "read") else open(os.fspath(file), "rb")


@contextlib.contextmanager
def parsing(name: str, what: str) -> Iterator[None]:
    """Parsers fail on corrupt input with all kinds of errors. Make them one, which says where."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{name}: cannot read {what}: {str(error) or type(error).__name__}") from error


def _generality(dtype: numpy.dtype) -> int | None:
    return 2 if is_floating(dtype) else {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind)


def _require_castable(where: str, stored: numpy.dtype, wanted: numpy.dtype) -> None:
    low, high = _generality(stored), _generality(wanted)
    if stored.kind != wanted.kind if low is None or high is None else low > high:
        raise TypeError(f"{where} has dtype {stored}, which cannot be loaded into {wanted}")


def _cast(where: str, values: numpy.ndarray, dtype: numpy.dtype) -> numpy.ndarray:
    if values.dtype == dtype:
        return values
    result = (values.astype(float32) if is_bfloat16(values.dtype) else values).astype(dtype)
    if dtype.kind in "iuSU" and not numpy.array_equal(result, values):
        raise ValueError(f"{where} has values that do not fit {dtype}")
    return result


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


class FileDeserializer(Deserializer):
    """Loads from a `Source`, whose keys start with `path`."""

    def __init__(self, source: Source, path: str, strict: bool, ignore_names: Any) -> None:
        self._source = source
        self._transaction: Transaction | None = None
        self.path = path
        self.strict = strict
        self.ignore_names = [] if ignore_names is None else ignore_names
        if not all(isinstance(each, str) or callable(each) for each in self._ignored()):
            raise ValueError(f"ignore_names must be a string, a callable or a list of them, got {ignore_names!r}")

    def _ignored(self) -> Iterable[Any]:
        return self.ignore_names if isinstance(self.ignore_names, list | tuple | set) else [self.ignore_names]

    def _ignores(self, key: str) -> bool:
        return any(each(key) if callable(each) else each == key for each in self._ignored())

    def __getitem__(self, key: str) -> Self:
        child = copy.copy(self)
        child.path = f"{self.path}{key.strip('/')}/"
        return child

    def _on_failure(self, undo: Callable[[], None]) -> None:
        if self._transaction is not None:
            self._transaction.undo.append(undo)

    def load(self, obj: Any) -> None:
        """Load `obj` wholly, or raise and leave it as it was. Entries that it does not use give a warning."""
        name, keys, target = self._source.name, self._keys(), as_serializable(obj)
        loader = copy.copy(self)
        loader._transaction = transaction = Transaction(target, self.path)
        try:
            target.serialize(loader)
        except BaseException as error:
            try:
                transaction.roll_back()
            except Exception as second:
                error.add_note(f"The object may be partly loaded, as putting it back failed too: {second!r}")
            if name not in str(error):
                where = name if transaction.latest is None else f"{name}, at or before {transaction.latest!r}"
                if type(error) in (ValueError, TypeError, json.JSONDecodeError):
                    error.args = (f"{where}: {error}",)
                else:
                    error.add_note(f"While loading {where}")
            raise
        finally:
            loader._transaction = None
            transaction.close()
        for message in self._surprises(type(obj).__name__, keys, transaction):
            warnings.warn(f"{name}: {message}", stacklevel=3)

    def _keys(self) -> list[str]:
        with parsing(self._source.name, "the list of its entries"):
            return [key for key in self._source.all_keys() if key != RUN_KEY and not key.startswith(REPLICAS)]

    def _surprises(self, kind: str, keys: list[str], done: Transaction) -> Iterator[str]:
        under_path = [key for key in keys if key.startswith(self.path)]
        if not done.used and (wanted := done.before.keys() - done.ignored):
            yield f"nothing was loaded. {kind} has the keys {_some(wanted)}, and the file {_some(keys) or 'none'}"
        elif unused := [key for key in under_path if key not in done.used and not self._ignores(key)]:
            yield f"{kind} left {len(unused)} entries unused: {_some(unused)}"
        names = [each for each in self._ignored() if isinstance(each, str)]
        if names and not done.ignored and not any(map(self._ignores, under_path)):
            yield f"ignore_names has {_some(names)}, which is no key of {kind} or of the file"

    def _read_all(self) -> dict[str, Any]:
        """What the file has under `path`, by the rest of each key."""
        keys = self._keys()
        under_path = [key for key in keys if key.startswith(self.path)]
        if self.path and not under_path:
            raise KeyError(f"{self._source.name} has no key that starts with {self.path!r}, only {_some(keys)}")
        return {key.removeprefix(self.path): self._load(key, None) for key in under_path if not self._ignores(key)}

    def __call__(self, key: str, value: Any) -> Any:
        key = self.path + key.lstrip("/")
        if not self._ignores(key):
            return self._load(key, value)
        if self._transaction is not None:
            self._transaction.ignored.add(key)
        return value

    def _load(self, key: str, value: Any) -> Any:
        name = self._source.name
        with parsing(name, repr(key)):
            present = self._source.has(key)
            entry = self._source.entry(key) if present else None
        if not present:
            if self.strict:
                raise KeyError(f"{name} has no entry {key!r}")
            return value
        where = f"{name}: {key!r}"
        if entry is not None and value is not None:
            _require_fit(where, entry, value)
        if self._transaction is not None:
            self._transaction.about_to_load(key, value)
        if entry is None:
            return None
        with parsing(name, repr(key)):
            values = entry.read()
        if not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder("="))
        if value is None:
            return values.astype(as_dtype("bfloat16")) if entry.was_bfloat16 else values
        return _store(where, values, value)


def _require_fit(where: str, entry: Entry, value: Any) -> None:
    if is_array(value):
        if entry.shape != value.shape and not math.prod(entry.shape) == value.size == 1:
            raise ValueError(f"{where} has shape {entry.shape}, which cannot be loaded into shape {value.shape}")
        _require_castable(where, entry.dtype, value.dtype)
    elif isinstance(value, str | bytes | int | float | complex | numpy.generic):
        if math.prod(entry.shape) != 1:
            raise ValueError(f"{where} has shape {entry.shape}, which cannot be loaded into a {type(value).__name__}")
        _require_castable(where, entry.dtype, numpy.asarray(0 if type(value) is int else value).dtype)


def _store(where: str, values: numpy.ndarray, value: Any) -> Any:
    if is_array(value):
        copyto(value, _cast(where, values, value.dtype).reshape(value.shape))
        return value
    if isinstance(value, str | bytes | int | float | complex | numpy.generic):
        return type(value)(values.item())
    return type(value)(values)
