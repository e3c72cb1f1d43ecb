import copy
import pickle

import numpy
import pytest

import dynchain
from dynchain import Chain, ChainList, Link, LinkHook, Parameter
from dynchain import links as L
from dynchain.optimizers import SGD


class Layer(Link):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.w = Parameter(dynchain.initializers.Normal(), (2,))
            self.lazy = Parameter(1.0)
        self.outside = Parameter(0.0, ())
        self.add_persistent("mean", numpy.zeros(2, "f"))
        self.add_persistent("history", [1])

    def forward(self, x, fail=False):
        if fail:
            raise ZeroDivisionError
        return x + 1


class Recorder(LinkHook):
    def __init__(self, name, log):
        self.name, self.log = name, log

    def forward_preprocess(self, args):
        self.log.append((self.name, args.forward_name, args.args, args.kwargs))

    def forward_postprocess(self, args):
        self.log.append((self.name, args.out))


def test_only_parameters_assigned_in_the_scope_are_registered():
    link = Layer()
    assert [path for path, _ in link.namedparams()] == ["/lazy", "/w"]
    assert [param.name for param in link.params(include_uninit=False)] == ["w"]
    with pytest.warns(UserWarning, match="/lazy"):
        assert link.count_params() == 2
    del link.lazy
    link.register_persistent("w")
    assert list(link.params()) == []


def test_parameters_from_keywords():
    link = Link(a=(2, 3), b=((2,), "d"), c=None, d=3)
    assert (link.a.shape, link.b.dtype, link.c.array, link.d.shape) == ((2, 3), "d", None, (3,))
    assert numpy.isnan(link.a.array).all()


def test_misuse():
    link = Layer()
    for call in (
        lambda: link.add_param("w"),
        lambda: link.add_persistent("w", 1),
        lambda: link.register_persistent("x"),
    ):
        with pytest.raises(AttributeError, match=r"'[wx]'"):
            call()
    with pytest.raises(ValueError, match="deep"):
        link.copy("deep")
    with pytest.raises(RuntimeError, match="super"), Link.__new__(Link).init_scope():
        pass


@pytest.mark.parametrize("mode", ["share", "copy", "init"])
def test_copy(mode):
    link = Layer()
    twin = link.copy(mode)
    assert twin.w is not link.w
    assert (twin.w.array is link.w.array) == (twin.mean is link.mean) == (twin.w.grad is None) == (mode == "share")
    assert numpy.array_equal(twin.w.array, link.w.array) == (mode != "init")
    twin.add_param("extra")
    assert len(list(link.params())) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_trains_by_itself(duplicate):
    optimizer = dynchain.optimizers.Adam().setup(Chain(a=ChainList(L.Linear(2, 2)), b=Layer()))
    x = numpy.ones((1, 2), "f")

    def step(optimizer):
        optimizer.update(lambda: dynchain.functions.sum(optimizer.target.a[0](x) ** 2))
        return optimizer.target.a[0].W.array.copy()

    step(optimizer)
    twin = duplicate(optimizer)
    numpy.testing.assert_array_equal(step(twin), step(optimizer))


@pytest.mark.parametrize("copy_persistent", [True, False])
def test_copyparams_and_addgrads_cross_devices(place, copy_persistent):
    source, target = Chain(a=ChainList(Layer())), Chain(a=ChainList(Layer())).to_device(place.device)
    theirs, ours = source.a[0], target.a[0]
    theirs.lazy.initialize(3)
    theirs.mean += 5
    theirs.history.append(2)
    target.copyparams(source, copy_persistent)
    numpy.testing.assert_array_equal(place.fetch(ours.w), theirs.w.array)
    assert ours.lazy.shape == (3,)
    assert (place.fetch(ours.mean)[0], ours.history) == ((5, [1, 2]) if copy_persistent else (0, [1]))
    assert ours.history is not theirs.history
    source.cleargrads()
    target.cleargrads()
    theirs.w.grad = numpy.ones(2, "f")
    target.addgrads(source)
    target.addgrads(source)
    assert place.fetch(ours.w.grad).tolist() == [2, 2]


def test_moving(place):
    model = Chain(a=Layer())
    assert model.to_device(place.device) is model
    model.a.lazy.initialize(1)
    assert model.a.xp is place.device.xp
    assert all(map(place.device.is_array_supported, (model.a.w.array, model.a.lazy.array, model.a.mean)))
    assert isinstance(model.to_cpu().a.mean, numpy.ndarray)


@pytest.mark.parametrize("method", ["to_cpu", pytest.param("to_gpu", marks=pytest.mark.gpu)])
def test_nested_overrides_of_the_older_moves_are_called_once(method):
    calls = []

    class Old(Chain):
        def to_cpu(self):
            calls.append(self.name)
            return super().to_cpu()

        def to_gpu(self, device=None):
            calls.append(self.name)
            return super().to_gpu(device)

    model = Old(a=Chain(b=Old(c=Old(d=Layer()))))
    getattr(model, method)()
    assert calls == [None, "b", "c"]
    assert (model.a.b.c.d.w.xp is numpy) == (method == "to_cpu")


def test_freezing():
    link = Layer()
    assert not link.update_enabled
    SGD().setup(link)
    link.disable_update()
    assert not link.update_enabled
    link.enable_update()
    assert link.update_enabled


def test_hooks_run_in_order_global_ones_first():
    log = []
    link = Layer().add_hook(Recorder("local", log))
    with Recorder("global", log):
        assert link(1, fail=False) == 2
        with pytest.raises(KeyError, match="global"), Recorder("global", log):
            pass
    call = ("forward", (1,), {"fail": False})
    assert log == [("global", *call), ("local", *call), ("global", 2), ("local", 2)]
    with pytest.raises(KeyError, match="local"):
        link.add_hook(Recorder("local", log))
    link.delete_hook("local")
    link(1)
    assert len(log) == 4


def test_a_later_base_class_can_supply_the_call():
    class Doubler:
        def __call__(self, x):
            return 2 * x

    class Mixed(Link, Doubler):
        pass

    assert Mixed()(4) == 8
