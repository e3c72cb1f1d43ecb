import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynchain import datasets
from dynchain.datasets import _cifar, _idx, _mnist, _ptb, _svhn

PIXELS = numpy.random.RandomState(0).randint(256, size=(2, 3072)).astype("B")
DIGITS, LABELS = PIXELS[:, :784].reshape(2, 28, 28), numpy.array([7, 1], "B")


def idx(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()


def md5(data):
    return hashlib.md5(data).hexdigest()


@pytest.mark.parametrize("name", list(_mnist._SOURCES))
def test_mnist_family(server, monkeypatch, tmp_path, name):
    files = [gzip.compress(idx(array)) for array in (DIGITS, LABELS)]
    server.answers = {f"/{file}.gz": [data] for names in _idx.FILES.values() for file, data in zip(names, files)}
    checksums = dict.fromkeys(_idx.FILES, tuple(map(md5, files)))
    source = _mnist._SOURCES[name]._replace(url=server.url + "/", md5=checksums, mirrors=(), installed=None)
    monkeypatch.setitem(_mnist._SOURCES, name, source)
    train, _ = getattr(datasets, name)()
    numpy.testing.assert_allclose(train[1][0], DIGITS[1].ravel() / 255, rtol=1e-6)
    assert (train[1][0].dtype, train[1][1].dtype, train[1][1]) == ("float32", "int32", 1)
    _, test = getattr(datasets, name)(False, 3, 255, "uint8", rgb_format=True)
    numpy.testing.assert_array_equal(test, numpy.stack([DIGITS] * 3, 1))
    assert len(server.requests) == 4
    cached = tmp_path / "cache/pfnet/chainer" / source.folder / "train.npz"
    cached.write_bytes(cached.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"train\.npz is damaged"):
        getattr(datasets, name)()


def test_installed_files_save_the_download(server, monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match="t10k-labels-idx1-ubyte"):
        _idx.read_idx_folder(tmp_path)
    for images, labels in _idx.FILES.values():
        (tmp_path / images).write_bytes(idx(DIGITS))
        (tmp_path / f"{labels}.gz").write_bytes(gzip.compress(idx(LABELS)))
    numpy.testing.assert_equal(_idx.read_idx_folder(tmp_path), ((DIGITS, LABELS),) * 2)
    source = _mnist._SOURCES["get_fashion_mnist"]._replace(url=server.url + "/", installed=str(tmp_path))
    monkeypatch.setitem(_mnist._SOURCES, "get_fashion_mnist", source)
    assert datasets.get_fashion_mnist()[0][0][1] == 7 and not server.requests


@given(st.integers(0, 40), st.binary(max_size=4), st.integers(0, 60), st.booleans())
def test_damaged_idx_is_read_or_refused(tmp_path_factory, place, junk, length, zipped):
    data = (gzip.compress if zipped else bytes)(idx(numpy.ones((2, 3, 4), "B")))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes((data[:place] + junk + data[place + len(junk) :])[:length])
    try:
        assert _idx.read_idx(path).size <= 40
    except ValueError as error:
        assert str(path) in str(error)


def serve_cifar(server, monkeypatch, name, members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    server.answers[f"/{name}"] = [buffer.getvalue()]
    monkeypatch.setattr(_cifar, "_URL", server.url + "/{}")
    monkeypatch.setitem(_cifar._MD5, name, md5(buffer.getvalue()))


def python2_batch(key):
    """A batch as Python 2 pickled the published ones, where bytes and text are one type."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89T\x00\x18\x00\x00" + PIXELS.tobytes() + b"tbU" + bytes([len(key)]) + key + b"](K\x07K\x01eu."
    )


@pytest.mark.parametrize(("name", "key", "length"), [("cifar-10", b"labels", 10), ("cifar-100", b"fine_labels", 2)])
def test_cifar(server, monkeypatch, name, key, length):
    batches = _cifar._BATCHES[name]
    members = {f"folder/{batch}": python2_batch(key) for batch in batches["train"]}
    members[f"folder/{batches['test'][0]}"] = pickle.dumps({"data": PIXELS, key: [7, 1]}, 2)
    serve_cifar(server, monkeypatch, name, members)
    train, test = getattr(datasets, "get_" + name.replace("-", ""))(scale=255)
    assert (len(train), len(test)) == (length, 2)
    numpy.testing.assert_equal([train[1], test[1]], [(PIXELS[1].reshape(3, 32, 32), 1)] * 2)


def test_unsound_archives_are_refused(server, monkeypatch, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setattr(_cifar, "_MAX_BYTES", 1000)
    for number, (members, reason) in enumerate(
        [
            ({"../train": b""}, "leads out"),
            ({"train": pickle.dumps(MakesFolder())}, "mkdir"),
            ({"a": bytes(1001)}, "1000"),
        ]
    ):
        monkeypatch.setenv("DYNCHAIN_DATASET_ROOT", str(tmp_path / str(number)))
        serve_cifar(server, monkeypatch, "cifar-100", members)
        with pytest.raises(ValueError, match=reason):
            datasets.get_cifar100()
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


def test_svhn(server, monkeypatch):
    buffer, images = io.BytesIO(), PIXELS.reshape(2, 3, 32, 32)
    pytest.importorskip("scipy.io").savemat(buffer, {"X": images.transpose(2, 3, 1, 0), "y": [[10], [3]]})
    server.answers = {f"/{split}": [buffer.getvalue()] for split in _svhn._MD5}
    monkeypatch.setattr(_svhn, "_URL", server.url + "/{}")
    monkeypatch.setattr(_svhn, "_MD5", dict.fromkeys(_svhn._MD5, md5(buffer.getvalue())))
    _, _, extra = datasets.get_svhn(scale=255, add_extra=True)
    numpy.testing.assert_equal(extra[:], [(images[0], 0), (images[1], 3)])


def test_ptb(server, monkeypatch):
    server.answers = {"/train": [b" b a \n\n c b\n"], "/valid": [b"a c\n"], "/test": [b"c\n"]}
    monkeypatch.setattr(_ptb, "_URL", server.url + "/{}")
    for _ in range(2):
        assert [words.tolist() for words in datasets.get_ptb_words()] == [[0, 1, 2, 2, 3, 0, 2], [1, 3, 2], [3, 2]]
        assert datasets.get_ptb_words_vocabulary() == {"b": 0, "a": 1, "<eos>": 2, "c": 3}
