"""Damaged files are read, or refused by name. tests/serializers/test_untrusted_files.py has npz and safetensors."""

import gzip
import io
import pickle
import re
import tracemalloc
import warnings
import zipfile

import numpy
import pytest

import dynchain
from dynchain import datasets, serializers
from dynchain.datasets import _cifar, _idx
from tests.datasets.test_builtin import PIXELS, idx
from tests.oracle.model_cases import saved_model
from tests.rounds import for_seeds
from tests.serializers.test_untrusted_files import corrupted, loaded_or_refused
from tests.training import scenarios


def damaged(data, seed):
    """Bytes changed, inserted or dropped; or a length field made huge; or the end cut off."""
    rng = numpy.random.default_rng(seed)
    at = rng.integers(len(data))
    return [corrupted(data, rng), data[:at] + b"\xff\xff\xff\x7f" + data[at + 4 :], data[:at]][rng.choice([0, 0, 1, 2])]


def within_memory(work):
    tracemalloc.start()
    try:
        work()
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20


@pytest.mark.parametrize("compression", [None, 4])
def test_hdf5(compression):
    model = saved_model(dynchain)
    model.stack(numpy.ones((1, 3), "f"))
    serializers.save_hdf5(stream := io.BytesIO(), model, compression)
    data = stream.getvalue()
    used = numpy.flatnonzero(numpy.frombuffer(data, "B"))  # Most of such a file is padding.

    def check(seed):
        rng, changed = numpy.random.default_rng(seed), bytearray(data)
        for at in rng.choice(used, rng.integers(1, 4)):
            changed[min(at + rng.integers(3), len(data) - 1)] = rng.integers(256)
        loaded_or_refused(serializers.load_hdf5, bytes(changed))

    for_seeds(60, check)


ODD_VALUES = [None, -1, 0, 2**40, 0.5, numpy.nan, True, "", "null", "{}", "[]", "[1]", '{"a": 1}', "[[", [], [[1, 2]]]


def test_entries_of_a_snapshot(tmp_path):
    """In a sound archive, one entry is missing, or holds something else."""

    def contents(trainer):
        return {key: repr(array.tolist()) for key, array in serializers.serialize(trainer).items()}

    done = scenarios.full_trainer(dynchain, tmp_path)
    done.run()
    saved = serializers.serialize(done)

    def check(seed):
        rng, entries = numpy.random.default_rng(seed), dict(saved)
        old = entries.pop(key := rng.choice(list(saved)))
        odd = [*ODD_VALUES, old.ravel()[1:], *([old * 0 - 1, old + 10**6] * 4 if old.dtype.kind == "i" else ())]
        if rng.random() < 0.9:
            entries[key] = numpy.asarray(odd[rng.integers(len(odd))])
        serializers.save_npz(path := tmp_path / "damaged", entries, compression=False)
        trainer = scenarios.full_trainer(dynchain, tmp_path)
        before = contents(trainer)
        try:
            with warnings.catch_warnings(action="ignore"):
                serializers.load_npz(path, trainer)
        except (ValueError, KeyError, TypeError) as error:
            assert str(path) in str(error), (key, error)
            assert any(part in str(error) for part in key.rsplit("/", 1)), (key, error)
            after = contents(trainer)
            assert {key: after[key] for key in before} == before
        numpy.random.random(1000)  # NumPy trusts the position in a state.

    for_seeds(60, check)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx(tmp_path, pack):
    data, path = pack(idx(numpy.ones((2, 3, 4), "B"))), tmp_path / "damaged"

    def check(seed):
        path.write_bytes(damaged(data, seed))
        try:
            within_memory(lambda: _idx.read_idx(path))
        except ValueError as error:
            assert str(path) in str(error)

    for_seeds(100, check)


def test_zipped_images(tmp_path):
    pytest.importorskip("PIL.Image").new("L", (3, 2), 9).save(image := io.BytesIO(), "png")
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", image.getvalue())

    def check(seed):
        (path := tmp_path / "damaged").write_bytes(damaged(stream.getvalue(), seed))
        try:
            assert datasets.ZippedImageDataset(path).get_example("a.png").tolist() == [[[9] * 3] * 2]
        except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
            assert str(path) in "".join([str(error), *getattr(error, "__notes__", ())])

    for_seeds(100, check)


def test_cifar_batch():
    data = pickle.dumps({"data": PIXELS, "labels": [7, 1]}, 3)
    head, _, tail = data.partition(PIXELS.tobytes())

    def check(seed):
        parts = [head, PIXELS.tobytes(), tail]
        parts[seed % 2 * 2] = damaged(parts[seed % 2 * 2], seed)

        def parse():
            try:
                images, labels = _cifar._parse_batch(b"".join(parts))
            except Exception as error:  # The caller turns any of them into a ValueError with the file's name.
                assert not isinstance(error, MemoryError)
            else:
                assert images.shape == (len(labels), 3072)

        with warnings.catch_warnings(action="ignore"):
            within_memory(parse)

    for_seeds(300, check)


def test_a_cifar_batch_cannot_ask_for_a_huge_memo():
    with pytest.raises(ValueError, match="memo"):
        _cifar._parse_batch(b"\x80\x02Nr\xff\xff\xff\x00.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_image_lists_and_text(tmp_path, encoding):
    data, path = 'café.png 3\r\n\n"sub/two words.png"\t-1\rlast.jpg +12'.encode(encoding), tmp_path / "damaged"

    def lines():
        text = datasets.TextDataset(path)
        try:
            assert text[::-1][::-1] == text[:]
            assert all("\r" not in line and "\n" not in line[:-1] for line in text[:])
        finally:
            text.close()

    def check(seed):
        path.write_bytes(damaged(data, seed))
        for read in (lambda: datasets.LabeledImageDataset(path), lambda: datasets.ImageDataset(path), lines):
            try:
                read()
            except ValueError as error:
                assert str(path) in str(error) and re.search(r"line \d", str(error))

    for_seeds(100, check)
