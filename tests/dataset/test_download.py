import hashlib
import os
import pathlib

import pytest

from dynchain import dataset
from dynchain.dataset import _download


def test_download_is_retried_and_cached_where_chainer_looks(server, tmp_path, capsys):
    url = server.url + "/file"
    server.answers["/file"] = [503, (10, b"cut"), b"contents"]
    path = tmp_path / "cache" / "_dl_cache" / hashlib.md5(url.encode()).hexdigest()
    assert dataset.cached_download(url) == dataset.cached_download(url) == str(path)
    assert path.read_bytes() == b"contents" and len(server.requests) == 3
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "reason", "requests"), [(404, "404", 1), (b"other", "checksum", 3), ((10**15, b""), "room", 3)]
)
def test_failure_says_where_to_put_the_file(server, answer, reason, requests):
    server.answers["/file"] = [answer]
    with pytest.raises(OSError, match=reason) as failure:
        _download.download(server.url + "/file", hashlib.md5(b"contents").hexdigest())
    path = pathlib.Path(str(failure.value).rpartition("save it as ")[2])
    assert len(server.requests) == requests and not path.exists()
    path.write_bytes(b"contents")
    assert dataset.cached_download(server.url + "/file") == str(path)


def test_mirror_comes_first_and_the_source_is_the_fallback(server):
    server.answers["/file"] = [b"contents"]
    _download.download(server.url + "/file", mirrors=[server.url + "/mirror"])
    assert server.requests == ["/mirror", "/file"]


def test_root(monkeypatch):
    monkeypatch.delenv("DYNCHAIN_DATASET_ROOT", raising=False)
    monkeypatch.setattr(_download, "_root", None)
    monkeypatch.setenv("CHAINER_DATASET_ROOT", "a")
    assert dataset.get_dataset_root() == "a"
    monkeypatch.setenv("DYNCHAIN_DATASET_ROOT", "b")
    assert dataset.get_dataset_root() == "b"
    dataset.set_dataset_root(pathlib.Path("c"))
    assert dataset.get_dataset_directory("d", create_directory=False) == os.path.join("c", "d")


def test_cache_or_load_file_keeps_nothing_from_a_failed_creator(tmp_path):
    def fail(path):
        pathlib.Path(path).write_text("half")
        raise KeyError

    with pytest.raises(KeyError):
        dataset.cache_or_load_file(tmp_path / "file", fail, None)
    assert os.listdir(tmp_path) == []
    assert dataset.cache_or_load_file(tmp_path / "file", lambda path: pathlib.Path(path).write_text("whole"), None) == 5
    assert dataset.cache_or_load_file(tmp_path / "file", fail, pathlib.Path.read_text) == "whole"
