import io
import pathlib
import tracemalloc
import warnings
import zipfile

import h5py
import numpy
import pytest

import dynchain
from dynchain import Link, serializers
from tests.oracle.model_cases import saved_model
from tests.rounds import for_seeds
from tests.serializers.test_formats import contents


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("make", [Touches, lambda path: [None], lambda path: 1])
@pytest.mark.parametrize("opened", [False, True])
def test_no_pickle_but_none_is_accepted(tmp_path, make, opened):
    array = numpy.empty((), object)
    array[()] = make(tmp_path / "ran")
    numpy.savez(path := tmp_path / "a.npz", w=array)
    with pytest.raises(ValueError, match=r"a\.npz: cannot read 'w': it holds pickled"):
        if opened:
            with numpy.load(path, allow_pickle=True) as npz:
                serializers.NpzDeserializer(npz).load(Link(w=None))
        else:
            serializers.load_npz(path, Link(w=None))
    assert not (tmp_path / "ran").exists()


def peak_memory_of_refusal(load, file, shape):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="'w'"):
            load(file, Link(w=shape))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [None, 2])
@pytest.mark.parametrize("directory_agrees", [False, True])
def test_absurd_sizes_in_npz(shape, directory_agrees):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        with archive.open("w.npy", "w") as member:
            numpy.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**28,)})
        if directory_agrees:
            archive.getinfo("w.npy").file_size += 2**30
            archive.getinfo("w.npy").compress_size += 2**30
    assert peak_memory_of_refusal(serializers.load_npz, stream, shape) < 2**20


@pytest.mark.parametrize("shape", [None, 2])
def test_absurd_sizes_in_hdf5(shape):
    with h5py.File(stream := io.BytesIO(), "w") as root:
        root.create_dataset("w", (2**28,), "f", chunks=(1024,))
    assert peak_memory_of_refusal(serializers.load_hdf5, stream, shape) < 2**20


def test_a_large_array_of_zeros_is_not_absurd(tmp_path):
    for save, load in [(serializers.save_npz, serializers.load_npz), (serializers.save_hdf5, serializers.load_hdf5)]:
        save(tmp_path / "zeros", {"w": numpy.zeros(5 << 20, "f")})
        load(tmp_path / "zeros", link := Link(w=None))
        assert link.w.size == 5 << 20 and not link.w.array.any()


@pytest.mark.parametrize("how", ["link", "storage"])
def test_hdf5_does_not_read_other_files(tmp_path, how):
    serializers.save_hdf5(other := str(tmp_path / "other"), Link(w=1))
    with h5py.File(tmp_path / "a", "w") as root:
        if how == "link":
            root["w"] = h5py.ExternalLink(other, "w")
        else:
            root.create_dataset("w", (1,), "f", external=other)
    with pytest.raises(ValueError, match="another file"):
        serializers.load_hdf5(tmp_path / "a", Link(w=1))


def corrupted(data, rng):
    data = bytearray(data)
    for at in rng.integers(len(data), size=rng.integers(1, 4)):
        data[at : at + rng.integers(1, 3)] = rng.bytes(rng.choice([1, 1, 1, 0, 2]))
    return bytes(data)


def loaded_or_refused(load, data):
    """What was loaded; or None after an error that named the file and changed nothing."""
    target = saved_model(dynchain)
    before = contents(target)
    try:
        with warnings.catch_warnings(action="ignore"):
            load(io.BytesIO(data), target)
    except (ValueError, KeyError, TypeError) as error:
        assert "<BytesIO>" in str(error)
        assert contents(target) == before
        return None
    return contents(target)


@pytest.fixture
def source():
    model = saved_model(dynchain)
    model.stack(numpy.ones((1, 3), "f"))
    return model


@pytest.mark.parametrize("compression", [False, True])
def test_a_corrupt_npz_never_gives_other_values(source, compression):
    serializers.save_npz(stream := io.BytesIO(), source, compression)
    assert loaded_or_refused(serializers.load_npz, stream.getvalue()) == contents(source)

    def check(seed):
        data = corrupted(stream.getvalue(), numpy.random.default_rng(seed))
        assert loaded_or_refused(serializers.load_npz, data) in (None, contents(source))

    for_seeds(200, check)


def test_corrupt_members_behind_good_checksums(source):
    serializers.save_npz(stream := io.BytesIO(), source)
    original, rng, refused = zipfile.ZipFile(stream), numpy.random.default_rng(0), 0
    for victim in rng.choice(original.namelist(), 200):
        with zipfile.ZipFile(damaged := io.BytesIO(), "w") as archive:
            for name in original.namelist():
                archive.writestr(name, corrupted(original.read(name), rng) if name == victim else original.read(name))
        refused += loaded_or_refused(serializers.load_npz, damaged.getvalue()) is None
    assert refused > 100


def test_corrupt_safetensors(source):
    serializers.save_safetensors(stream := io.BytesIO(), source)
    rng = numpy.random.default_rng(0)
    results = [loaded_or_refused(serializers.load_safetensors, corrupted(stream.getvalue(), rng)) for _ in range(200)]
    assert results.count(None) > 100
