import importlib
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    """Imports an example by name, with its folder on the path as when it is run."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture(params=["-1", pytest.param("0", marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def device(request):
    return request.param
