"""What holds for every format."""

import errno
import io
import os
import pickle
import types
import warnings

import numpy
import pytest

import dynchain
from dynchain import Chain, Link, optimizers, serializers
from dynchain import functions as F
from dynchain import links as L
from tests.oracle.model_cases import saved_model, train_saved_model
from tests.recorded_models import DATA, assert_as_recorded


@pytest.fixture(params=["npz", "hdf5", "safetensors"])
def form(request, tmp_path):
    name = request.param
    save, load = getattr(serializers, f"save_{name}"), getattr(serializers, f"load_{name}")
    return types.SimpleNamespace(name=name, save=save, load=load, path=tmp_path / "wéights")


class Values:
    def __init__(self, **values):
        vars(self).update(values)

    def serialize(self, serializer):
        for name, value in vars(self).items():
            if hasattr(value, "serialize"):
                value.serialize(serializer[name])
            else:
                setattr(self, name, serializer(name, value))


def contents(obj):
    return {key: (array.dtype.name, array.tolist()) for key, array in serializers.serialize(obj).items()}


def trained(steps=2):
    optimizer = optimizers.Adam(0.1).setup(saved_model(dynchain))
    train_saved_model(dynchain, optimizer, steps)
    return Values(optimizer=optimizer, model=optimizer.target)


@pytest.mark.parametrize(("suffix", "load"), [("npz", serializers.load_npz), ("h5", serializers.load_hdf5)])
def test_training_resumes_from_chainers_files(suffix, load, mocker):
    mocker.patch.multiple(pickle, load=None, loads=None)
    run = trained(0)
    with warnings.catch_warnings(action="error"):
        load(DATA / "saved_by_chainer" / f"adam.{suffix}", run.optimizer)
        load(DATA / "saved_by_chainer" / f"model.{suffix}", run.model)
    train_saved_model(dynchain, run.optimizer, 2)
    assert_as_recorded("resumed", {path: param.array for path, param in run.model.namedparams(False)}, 1e-6)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("steps_before_loading", [0, 1])
def test_a_resumed_run_has_the_same_bits(form, steps, steps_before_loading):
    unbroken, resumed = trained(steps), trained(steps_before_loading)
    for run in (unbroken, resumed) if steps_before_loading else (unbroken,):
        run.model.stack(numpy.ones((1, 3), "f"))
    form.save(form.path, unbroken)
    position = numpy.random.get_state()[2]
    form.load(form.path, resumed)
    assert numpy.random.get_state()[2] == position
    for run in (unbroken, resumed):
        train_saved_model(dynchain, run.optimizer, 2)
    assert contents(resumed) == contents(unbroken)


def test_every_kind_of_value_through_a_file_object(form):
    arrays = {
        "strided": numpy.arange(6.0).reshape(2, 3).T,
        "empty": numpy.ones((0, 2), "e"),
        "bfloat": numpy.array([1e30, -1.5], dynchain.get_dtype("bfloat16")),
    }
    scalars = {"flag": True, "count": 2**40, "rate": 0.1, "text": "é", "blank": "", "narrow": numpy.float32(2)}
    form.save(stream := io.BytesIO(), Values(**arrays, **scalars, nothing=None, items=[1, 2]))
    for blanks in ({name: numpy.zeros_like(array) for name, array in arrays.items()}, dict.fromkeys(arrays)):
        loaded = Values(**blanks, **{name: type(value)() for name, value in scalars.items()}, nothing=1, items=[])
        stream.seek(0)
        form.load(stream, loaded)
        assert contents(loaded) == contents({**arrays, **scalars, "nothing": None, "items": [1, 2]})
        assert all(type(getattr(loaded, name)) is type(value) for name, value in scalars.items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_devices_and_dtypes_are_the_targets(form, place, dtype):
    source = Chain(a=L.Linear(2, 2))
    source.add_persistent("late", numpy.ones(2, "f"))
    form.save(form.path, source.to_device(place.device))
    with dynchain.using_config("dtype", dtype):
        target = Chain(a=L.Linear(2))
        target.add_persistent("late", None)
        form.load(form.path, target.to_device(place.device))
    assert all(map(place.device.is_array_supported, (target.a.W.array, target.late)))
    assert target.a.W.dtype.name == dtype
    numpy.testing.assert_array_equal(place.fetch(target.a.W), place.fetch(source.a.W).astype(dtype))


@pytest.mark.parametrize(
    ("stored", "value", "error"),
    [
        (numpy.ones(1), numpy.zeros(3), ValueError),
        (numpy.ones((2, 3)), numpy.zeros((3, 2)), ValueError),
        (numpy.ones(2), numpy.zeros(2, "i"), TypeError),
        (numpy.array([2**40]), numpy.zeros(1, "i"), ValueError),
        (numpy.ones(2), 0.0, ValueError),
        (3.7, 0, TypeError),
        ("3", 0, TypeError),
    ],
)
def test_a_misfit_names_the_file_and_the_key(form, stored, value, error):
    form.save(form.path, {"a/b": stored})
    with pytest.raises(error, match="wéights: 'a/b'"):
        form.load(form.path, Values(a=Values(b=value)))


@pytest.mark.parametrize("steps", [0, 1])
def test_a_failed_load_changes_nothing(form, place, steps):
    class Log:
        def __init__(self, text):
            self.text = text

        def serialize(self, serializer):
            self.text = serializer("text", "" if isinstance(serializer, dynchain.Deserializer) else self.text)

    form.save(form.path, Values(run=trained(), log=Log("new")))
    target = Values(run=trained(steps), log=Log("old"), missing=0)
    target.run.model.to_device(place.device)
    before = contents(target)
    with pytest.raises(KeyError, match="wéights has no entry 'missing'") as caught:
        form.load(form.path, target)
    assert contents(target) == before
    assert not hasattr(caught.value, "__notes__")


def test_a_failed_load_restores_what_cannot_be_saved_yet(form):
    class LoadOnly(Values):
        def serialize(self, serializer):
            if not isinstance(serializer, dynchain.Deserializer):
                raise RuntimeError("not started")
            super().serialize(serializer)

    form.save(form.path, {"a": numpy.ones(1), "b": 1})
    target = LoadOnly(a=numpy.zeros(1), b=0, c=0)
    with pytest.raises(KeyError):
        form.load(form.path, target)
    assert (target.a[0], target.b) == (0, 0)


def test_optimizer_state_must_fit(form):
    def stepped(optimizer, size):
        optimizer.setup(Link(w=size)).update()
        return optimizer

    target = optimizers.Adam().setup(Link(w=2))
    form.save(form.path, stepped(optimizers.Adam(), 3))
    with pytest.raises(ValueError, match=r"wéights.*w/m has shape \(3,\)"):
        form.load(form.path, target)
    form.save(form.path, stepped(optimizers.SGD(), 2))
    with pytest.raises(KeyError, match="w/m"):
        form.load(form.path, target)
    assert (target.t, target.target.w.update_rule.state) == (0, None)


def test_mixed_precision_resumes_with_its_extra_state(form):
    def start():
        link = Link()
        link.add_param("w", None, initializer=numpy.ones(1, "e"))
        optimizer = optimizers.SGD(1e-4).setup(link)
        optimizer.use_fp32_update()
        optimizer.loss_scaling()
        return Values(
            model=link, optimizer=optimizer, extra=types.SimpleNamespace(serialize=optimizer._serialize_precision)
        )

    def train(run):
        for _ in range(2):
            run.optimizer.update(lambda: F.sum(run.model.w))

    unbroken, resumed = start(), start()
    train(unbroken)
    form.save(form.path, unbroken)
    form.load(form.path, resumed)
    train(unbroken)
    train(resumed)
    assert contents(resumed) == contents(unbroken)
    assert resumed.model.w.array[0] < 1


def test_warnings(form):
    form.save(form.path, L.Linear(2, 2))
    with pytest.warns(UserWarning, match="wéights.*unused: b"):
        form.load(form.path, L.Linear(2, 2, nobias=True))
    form.save(form.path, L.Linear(2))
    with pytest.warns(UserWarning, match="W was saved uninitialised"):
        form.load(form.path, L.Linear(2, 2))


def test_objects_are_not_saved(form):
    with pytest.raises(TypeError, match="'a'"):
        form.save(form.path, Values(a={1: 2}))
    assert not os.listdir(form.path.parent)


def test_a_full_disk_leaves_the_old_file(form, mocker):
    form.save(form.path, Values(a=1))
    before = form.path.read_bytes()
    mocker.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match=r"No space.*wéights") as caught:
        form.save(form.path, Values(a=2))
    assert (caught.value.errno, form.path.read_bytes()) == (errno.ENOSPC, before)
    assert os.listdir(form.path.parent) == [form.path.name]


def test_saving_keeps_symbolic_links_and_permissions(form):
    form.path.touch(0o600)
    (latest := form.path.with_name("latest")).symlink_to(form.path)
    form.save(latest, Values(a=1))
    assert (latest.is_symlink(), form.path.stat().st_mode & 0o777) == (True, 0o600)
    assert form.path.stat().st_size


def test_truncated_files_are_refused(form):
    form.save(form.path, trained())
    whole, target = form.path.read_bytes(), trained(0)
    for length in numpy.linspace(0, len(whole) - 1, 12, dtype=int):
        form.path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="wéights: cannot read"):
            form.load(form.path, target)


def test_another_models_file_that_has_every_key_loads_with_a_warning(form):
    lstm, gru = L.NStepLSTM(1, 3, 3, 0), L.NStepGRU(1, 3, 3, 0)
    form.save(form.path, lstm)
    with pytest.warns(UserWarning, match="4 entries unused: 0/b6, 0/b7, 0/w6, 0/w7"):
        form.load(form.path, gru)
    numpy.testing.assert_array_equal(gru[0].w5.array, lstm[0].w5.array)


def test_another_models_file_that_does_not_fit_changes_nothing(form):
    form.save(form.path, L.NStepLSTM(1, 2, 3, 0))
    before = contents(gru := L.NStepGRU(1, 2, 3, 0))
    with pytest.raises(ValueError, match=r"'0/w3' has shape \(3, 2\)"):
        form.load(form.path, gru)
    assert contents(gru) == before
