import gc

import hypothesis
import pytest

import dynchain
from tests.places import PLACES

pytest_plugins = ["dynchain.testing._plugin"]

_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=20, derandomize=True, **_SETTINGS)
hypothesis.settings.register_profile("long", max_examples=300, **_SETTINGS)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    """Recordings collect garbage, and would each walk through all the collected tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    dynchain.seed(0)


@pytest.fixture(params=PLACES)
def place(request):
    """Runs the test on NumPy, on the kernels built for the host, and on a GPU without and with cuDNN."""
    with request.param.active() as active:
        yield active
