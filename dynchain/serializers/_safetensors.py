"""safetensors files, through the library of that name. Strings and None, which the format lacks, go in its metadata."""

import json
from collections.abc import Iterable
from typing import Any

import numpy

from dynchain.serializers._loading import Entry, FileDeserializer, Source, name_of, parsing, reading
from dynchain.serializers._saving import is_none, serialize, writing
from dynchain.utils._dtypes import as_dtype
from dynchain.utils._optional import require

_METADATA_KEY = "dynchain.values"
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def _library(module: str) -> Any:
    return require(module, "safetensors", "A safetensors file")


class _Tensors(Source):
    def __init__(self, library: Any, contents: bytes, name: str) -> None:
        self.name = name
        self._tensors = dict(library.deserialize(contents))
        header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
        self._values = dict(json.loads((header.get("__metadata__") or {}).get(_METADATA_KEY, "{}")))

    def all_keys(self) -> Iterable[str]:
        return [*self._tensors, *self._values]

    def has(self, key: str) -> bool:
        return key in self._tensors or key in self._values

    def entry(self, key: str) -> Entry | None:
        if key in self._values:
            if self._values[key] is None:
                return None
            array = numpy.asarray(self._values[key], str)
        else:
            tensor = self._tensors[key]
            if tensor["dtype"] not in _DTYPES:
                raise ValueError(f"its dtype {tensor['dtype']} is not supported")
            array = numpy.frombuffer(tensor["data"], as_dtype(_DTYPES[tensor["dtype"]])).reshape(tensor["shape"])
        return Entry(array.shape, array.dtype, array.copy)


def save_safetensors(file: Any, obj: Any) -> None:
    """Save `obj`, or a dict of arrays, to a path or a binary file object, under the keys that `save_npz` uses."""
    library = _library("safetensors.numpy")
    tensors, values = {}, {}
    for key, array in serialize(obj).items():
        if is_none(array) or array.dtype.kind == "U":
            values[key] = array.tolist()
        elif array.dtype.name in _DTYPES.values():
            tensors[key] = numpy.asarray(array, order="C")  # The library ignores strides.
        else:
            raise TypeError(f"cannot save {key!r}: safetensors has no dtype {array.dtype}")
    contents = library.save(tensors, {_METADATA_KEY: json.dumps(values)} if values else None)
    with writing(file) as stream:
        stream.write(contents)


def load_safetensors(file: Any, obj: Any, path: str = "", strict: bool = True, ignore_names: Any = None) -> None:
    """Load `obj` from a path or a binary file object, wholly or not at all. The options are those of `load_npz`."""
    library, name = _library("safetensors"), name_of(file)
    with reading(file) as stream, parsing(name, "it as a safetensors file"):
        source = _Tensors(library, stream.read(), name)
    FileDeserializer(source, path, strict, ignore_names).load(obj)
