import io
import warnings

import h5py
import numpy
import pytest

from dynchain import Chain, serializers
from dynchain import links as L
from tests.recorded_models import DATA
from tests.serializers.test_formats import Values, contents, trained


@pytest.mark.parametrize(("name", "part"), [("model", "model"), ("adam", "optimizer")])
def test_files_hold_what_chainers_do(tmp_path, name, part):
    def npz_layout(path):
        with numpy.load(path, allow_pickle=True) as npz:
            return {key: (array.shape, array.dtype) for key, array in npz.items()}

    def hdf5_layout(path):
        layout = {}
        with h5py.File(path) as root:
            root.visititems(lambda key, item: layout.update({key: [getattr(item, a, 0) for a in ("shape", "dtype")]}))
        return layout

    for suffix, save, layout in [("npz", serializers.save_npz, npz_layout), ("h5", serializers.save_hdf5, hdf5_layout)]:
        save(tmp_path / suffix, getattr(trained(), part))
        assert layout(tmp_path / suffix) == layout(DATA / "saved_by_chainer" / f"{name}.{suffix}")


def test_files_from_numpy():
    matrix = numpy.arange(6.0).reshape(2, 3)
    numpy.savez(stream := io.BytesIO(), a=numpy.asfortranarray(matrix), b=matrix.astype(">f8"), c=None)
    serializers.load_npz(stream, loaded := Values(a=None, b=None, c=1))
    assert contents(loaded) == contents({"a": matrix, "b": matrix, "c": None})


@pytest.mark.parametrize("ignore_names", ["a/W", ["a/W"], lambda key: key.endswith("W"), ("x", "a/W".__eq__)])
def test_path_and_ignore_names(ignore_names):
    source, target = Chain(a=L.Linear(2, 2, initial_bias=1), z=L.Linear(1)), L.Linear(5, 2, initialW=3)
    serializers.save_npz(stream := io.BytesIO(), source)
    with warnings.catch_warnings(action="error"):
        serializers.load_npz(stream, target, "a/", ignore_names=ignore_names)
    assert (target.W.array == 3).all() and (target.b.array == 1).all()


def test_what_a_lenient_load_lacks_is_kept():
    serializers.NpzDeserializer({"a": 1}, strict=False).load(loaded := Values(a=0, b=Values(c=5)))
    assert (loaded.a, loaded.b.c) == (1, 5)
    with h5py.File(io.BytesIO(), "w") as root:
        serializers.HDF5Serializer(root).save(Values(a=2))
        serializers.HDF5Deserializer(root, strict=False).load(loaded)
    assert (loaded.a, loaded.b.c) == (2, 5)


def test_a_save_interrupted_halfway_leaves_the_old_file(tmp_path, mocker):
    serializers.save_npz(path := tmp_path / "a", Values(a=1, b=1))
    before = path.read_bytes()
    mocker.patch("numpy.lib.format.write_array", side_effect=[None, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        serializers.save_npz(path, Values(a=2, b=2))
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
