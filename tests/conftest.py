import hypothesis
import pytest

import dynchain
from tests.places import PLACES

pytest_plugins = ["dynchain.testing._plugin"]

_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=20, derandomize=True, **_SETTINGS)
hypothesis.settings.register_profile("long", max_examples=300, **_SETTINGS)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    dynchain.seed(0)


@pytest.fixture(params=PLACES)
def place(request):
    """Runs the test on NumPy, on the kernels built for the host, and on a GPU without and with cuDNN."""
    with request.param.active() as active:
        yield active
