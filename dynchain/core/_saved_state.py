"""Helpers for `serialize` methods whose files may come from Chainer, which saves less."""

from typing import Any

from dynchain.core._serializer import Deserializer


def is_loading(serializer: Any) -> bool:
    return isinstance(serializer, Deserializer)


def serialize_optional(serializer: Any, key: str, value: Any) -> Any:
    """`serializer(key, value)`, which keeps `value` if the file being loaded lacks the key."""
    try:
        return serializer(key, value)
    except KeyError:
        return value
