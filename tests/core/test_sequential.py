import functools
import pickle

import numpy
import pytest

from dynchain import Sequential
from dynchain import links as L


def test_tuples_are_unpacked_and_lists_are_not():
    assert Sequential(divmod, lambda a, b: [a, b], sum)(7, 2) == 4


def test_paths_count_only_links():
    first, second, third = (L.Linear(1, 1, nobias=True) for _ in range(3))
    model = Sequential(abs, first, abs, second)
    model.insert(2, third)
    assert [(path, id(param)) for path, param in model.namedparams()] == [
        ("/0/W", id(first.W)),
        ("/1/W", id(third.W)),
        ("/2/W", id(second.W)),
    ]
    model[1] = abs
    assert model.pop() is second
    assert (list(model), list(model.children()), third.name) == ([abs, abs, third, abs], [third], "0")


def test_searching_and_removing():
    model = Sequential(abs, L.Linear(1), functools.partial(abs), abs, L.Linear(1))
    assert (model.count(abs), model.index(abs, 1), model.count_by_layer_type("Linear")) == (2, 3, 2)
    model.remove(abs)
    model.remove_by_layer_type("Linear")
    assert (len(model), model[1], list(model.params())) == (2, abs, [])
    model.clear()
    assert abs not in model


def test_joining_and_flattening():
    pair = Sequential(abs, len)
    assert list(pair + pair) == list(Sequential(Sequential(pair), abs, len).flatten()) == [abs, len] * 2
    pair += pair
    assert list(reversed(pair)) == [len, abs] * 2


@pytest.mark.parametrize("mode", ["share", "copy", "init"])
def test_repeat(mode):
    block = Sequential(L.Linear(2, 2), lambda x: x)
    first, second = block.repeat(2, mode)
    assert first[0] is next(first.children()) is not second[0]
    assert (first[0].W.array is second[0].W.array) == (mode == "share")
    assert numpy.array_equal(first[0].W.array, second[0].W.array) == (mode != "init")
    assert len(block.repeat(0)) == 0


def test_pickling():
    model, x = Sequential(L.Linear(2, 2), abs), numpy.ones((1, 2), "f")
    twin = pickle.loads(pickle.dumps(model))
    assert twin[0] is next(twin.children())
    numpy.testing.assert_array_equal(twin(x).array, model(x).array)


def test_misuse():
    model = Sequential(abs)
    for call in (
        lambda: model.append(1),
        lambda: model + 1,
        lambda: model.remove(len),
        lambda: model.__setitem__(1, abs),
    ):
        with pytest.raises(ValueError):
            call()
    assert list(model) == [abs]
    with pytest.raises(RuntimeError, match="without layers"):
        Sequential()(1)
