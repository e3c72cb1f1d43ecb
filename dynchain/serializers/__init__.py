"""Saving and loading anything with a `serialize` method. Saves are atomic; loads are all or nothing."""

from dynchain.serializers._hdf5 import HDF5Deserializer, HDF5Serializer, load_hdf5, save_hdf5
from dynchain.serializers._npz import NpzDeserializer, load_npz, save_npz
from dynchain.serializers._safetensors import load_safetensors, save_safetensors
from dynchain.serializers._saving import DictionarySerializer, serialize

__all__ = [
    "DictionarySerializer",
    "HDF5Deserializer",
    "HDF5Serializer",
    "NpzDeserializer",
    "load_hdf5",
    "load_npz",
    "load_safetensors",
    "save_hdf5",
    "save_npz",
    "save_safetensors",
    "serialize",
]
