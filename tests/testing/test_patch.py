import sys
import types

import pytest

from dynchain import testing
from dynchain.backends import cudnn
from dynchain.backends.cudnn import libcudnn


class Thing:
    def method(self, x):
        return self, x

    @classmethod
    def of_class(cls, x):
        return cls, x

    @staticmethod
    def static(x):
        return None, x


class Child(Thing):
    pass


@pytest.fixture(autouse=True)
def subject(monkeypatch):
    module = types.ModuleType("subject")
    vars(module).update(double=lambda x: 2 * x, Thing=Thing, Child=Child)
    monkeypatch.setitem(sys.modules, "subject", module)
    return module


@pytest.fixture
def calls(monkeypatch):
    """Two entry points that record their calls, and need no GPU."""
    calls = []
    monkeypatch.setattr(libcudnn, "poolingForward", lambda x: calls.append(x) or x)
    monkeypatch.setattr(cudnn, "pooling_forward", lambda x: libcudnn.poolingForward(x))
    return calls


@pytest.mark.parametrize("options", [{}, {"autospec": True}])
def test_the_original_is_called_unless_wraps_is_given(subject, options):
    original = subject.double
    with testing.patch("subject.double", **options) as outer, testing.patch("subject.double", **options) as inner:
        assert subject.double(2) == 4
        inner.side_effect = KeyError
        with pytest.raises(KeyError):
            subject.double(3)
    outer.assert_called_once_with(2)
    assert inner.call_count == 2
    with testing.patch("subject.double", wraps=abs, **options):
        assert subject.double(-2) == 2
    with testing.patch("subject.double", wraps=None, **options) as entry:
        assert subject.double(2) is entry.return_value
    with testing.patch("subject.double", return_value=7, **options):
        assert subject.double(2) == 7
    assert subject.double is original


def test_autospec_checks_the_signature(subject):
    with testing.patch("subject.double", autospec=True, wraps=None), pytest.raises(TypeError):
        subject.double(1, 2)


@pytest.mark.parametrize("autospec", [None, True])
@pytest.mark.parametrize("owner", ["Thing", "Child"])
@pytest.mark.parametrize("name", ["method", "of_class", "static"])
def test_methods(name, owner, autospec):
    child, before = Child(), (dict(vars(Thing)), dict(vars(Child)))
    target = f"subject.{owner}.{name}"
    with testing.patch(target, autospec=autospec) as outer, testing.patch(target, autospec=autospec) as inner:
        assert getattr(child, name)(1) == ({"method": child, "of_class": Child, "static": None}[name], 1)
        assert getattr(Child, name).called
    for entry in outer, inner:
        entry.assert_called_once_with(*([child, 1] if autospec and name == "method" else [1]))
    assert (dict(vars(Thing)), dict(vars(Child))) == before


@testing.patch("subject.double")
def test_as_a_decorator(entry, subject):
    assert subject.double(1) == 2
    assert entry.called


def test_start_stop_and_new(subject):
    patcher = testing.patch("subject.double", abs)
    assert patcher.start() is subject.double is abs
    patcher.stop()
    assert subject.double(-1) == -2


@pytest.mark.parametrize(
    "target",
    [
        "cupy.cudnn.pooling_forward",
        "chainer.backends.cudnn.pooling_forward",
        "chainer.cuda.cudnn.pooling_forward",
        "cupy.cuda.cudnn.poolingForward",
        "dynchain.backends.cudnn.libcudnn.poolingForward",
        "chainer.functions.pooling.pooling_2d.libcudnn.poolingForward",
    ],
)
def test_every_spelling_is_on_the_real_path(calls, target):
    with testing.patch(target) as entry:
        cudnn.pooling_forward(5)
    entry.assert_called_once_with(5)
    assert calls == [5]


def test_whole_modules_nest_and_keep_their_constants(calls, monkeypatch):
    monkeypatch.setattr(libcudnn, "CONSTANT", 3, raising=False)
    before = dict(vars(libcudnn))
    with (
        testing.patch("chainer.functions.pooling.pooling_2d.libcudnn", autospec=True) as first,
        testing.patch("chainer.functions.pooling.pooling_nd.libcudnn", autospec=True) as second,
        testing.patch("cupy.cudnn") as arrays,
    ):
        assert cudnn.pooling_forward(5) == 5
        assert first.CONSTANT == second.CONSTANT == libcudnn.CONSTANT == 3
        assert not hasattr(first, "nothing")
        second.poolingForward = lambda x: "assigned"
        assert cudnn.pooling_forward(6) == "assigned"
    first.poolingForward.assert_called_once_with(5)
    assert (arrays.pooling_forward.call_count, first.poolingBackward.called, calls) == (2, False, [5])
    assert vars(libcudnn) == before


def test_a_whole_module_with_wraps_none_calls_nothing(calls):
    with testing.patch("cupy.cuda.cudnn", wraps=None) as library:
        cudnn.pooling_forward(5)
    assert (library.poolingForward.call_count, calls) == (1, [])


@pytest.mark.parametrize("target", ["cupy.cudnn.nothing", "chainer.functions.pooling.nothing.libcudnn"])
def test_a_misspelt_target_raises(target):
    with pytest.raises(AttributeError, match="nothing"), testing.patch(target):
        pass
