import io

import numpy
import pytest

import dynchain
from dynchain import links as L
from dynchain import serializers
from dynchain.link_hooks import SpectralNormalization, TimerHook, WeightStandardization
from dynchain.utils.type_check import InvalidType
from tests.oracle.model_cases import LINK_HOOKS, run_link_hook
from tests.recorded_models import assert_as_recorded

X = numpy.array([[1, 2, 3]], "f")


@pytest.mark.parametrize("case", LINK_HOOKS)
def test_as_chainer(place, case):
    assert_as_recorded(case, run_link_hook(dynchain, case, place.device), 5e-5)


def test_the_weight_comes_back_after_two_hooks_and_after_an_error():
    link = L.Linear(3, 2).add_hook(WeightStandardization()).add_hook(SpectralNormalization())
    weight = link.W
    link(X)
    assert link.W is weight
    with pytest.raises(InvalidType):
        link(X[:, :2])
    assert link.W is weight


def test_a_lazy_link_loads_its_vector_and_gamma():
    trained, fresh = (L.Linear(2).add_hook(SpectralNormalization(use_gamma=True)) for _ in range(2))
    trained(X)
    serializers.NpzDeserializer(serializers.serialize(trained)).load(fresh)
    numpy.testing.assert_array_equal(fresh(X).array, trained(X).array)
    fresh.delete_hook("SpectralNormalization")
    assert sorted(serializers.serialize(fresh)) == ["W", "b"]


@pytest.mark.parametrize("hook", [SpectralNormalization, WeightStandardization])
def test_misuse(hook):
    link = L.Linear(2)
    with pytest.raises(ValueError, match="'V'"):
        link.add_hook(hook(weight_name="V"))
    assert not link.local_link_hooks
    with pytest.raises(NotImplementedError, match="add_hook"), hook():
        pass


def test_timer(place):
    model = dynchain.Sequential(L.Linear(2), L.Linear(2)).to_device(place.device)
    with TimerHook() as timer:
        model(place.send(X))
    assert [name for name, _ in timer.call_history] == ["Linear", "Linear", "Sequential"]
    assert timer.total_time() == timer.call_history[-1][1]
    assert timer.summary()["Linear"]["occurrence"] == 2
    timer.print_report("ms", report := io.StringIO())
    assert report.getvalue().splitlines()[0] == "  LinkName  ElapsedTime  Occurrence"
