import contextlib
import warnings

import pytest

from dynchain.compiler import CompileWarning, bystanders, recording, versions
from tests.places import KERNEL_PLACES


@pytest.fixture(params=KERNEL_PLACES)
def place(request):
    """Where kernels run. A step that falls back to eager fails the test."""
    with request.param.active() as active, warnings.catch_warnings():
        warnings.simplefilter("error", CompileWarning)
        yield active


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], versions.record
    monkeypatch.setattr(versions, "record", lambda *arguments: made.append(record(*arguments)) or made[-1])
    return made


@pytest.fixture
def unheld(monkeypatch):
    """Other threads' work stands for that of a library's call which is under way, and does not wait for a recording."""
    monkeypatch.setattr(bystanders, "held", contextlib.nullcontext)


@pytest.fixture
def meanwhile(monkeypatch):
    """`meanwhile(work)` has it done once in each recording, while the step's stand-ins are in place."""

    def arrange(work):
        def deliver(*arguments):
            work()
            return original(*arguments)

        monkeypatch.setattr(recording, "deliver", deliver)

    original = recording.deliver
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        yield arrange
