"""Which snapshot a run resumes from, which it deletes, and what it saves when it fails."""

import contextlib
import functools
import os
import threading

import numpy
import pytest

import dynchain
from dynchain import functions as F
from dynchain import links as L
from dynchain import serializers
from dynchain.training import extensions
from dynchain.training.extensions import snapshot_writers
from tests.training.scenarios import make_trainer, model_of

EVERY_STEP = (1, "iteration")


def run(out, stop, diverge_at=None, of_model=False, resume=None, **options):
    """Returns the iterations that were made."""
    trainer, steps = make_trainer(dynchain, out, (stop, "iteration")), []
    trainer.extend(lambda t: steps.append(t.updater.iteration))
    trainer.extend(
        lambda _: model_of(trainer).predictor.W.array.fill(numpy.nan), "nan", lambda _: steps[-1] == diverge_at
    )
    trainer.extend(extensions.snapshot(target=model_of(trainer) if of_model else None, **options), trigger=EVERY_STEP)
    if resume:
        serializers.load_npz(out / resume, trainer)
    trainer.run()
    return steps


def kept(out):
    return sorted(int(path.name.rpartition("_")[2]) for path in out.iterdir() if path.is_file())


@pytest.mark.parametrize(
    "filename", ["snapshot_{.updater.iteration}", "{0.observation[main/loss]}_{0.updater.iteration}"]
)
def test_a_copied_folder_resumes_from_its_furthest_snapshot(tmp_path, filename):
    run(tmp_path, 11, filename=filename)
    for moment, path in enumerate(sorted(tmp_path.iterdir())):
        os.utime(path, (moment, moment))
    assert run(tmp_path, 12, filename=filename, autoload=True, n_retains=2) == [12]
    assert kept(tmp_path) == [11, 12]


@pytest.mark.parametrize("of_model", [False, True])
def test_a_run_deletes_only_its_own(tmp_path, of_model):
    run(tmp_path, 7, of_model=of_model, n_retains=2)
    run(tmp_path, 3, of_model=of_model, n_retains=1)
    assert kept(tmp_path) == [3, 6, 7]
    if not of_model:
        assert run(tmp_path, 4, autoload=True, n_retains=1) == [4]
        assert kept(tmp_path) == [4, 6, 7]


@pytest.mark.parametrize("options", [{"n_retains": 1}, {"of_model": True, "filename": "best"}])
def test_no_run_writes_over_anothers_file(tmp_path, options):
    run(tmp_path, 2, **options)
    (first,) = tmp_path.iterdir()
    contents = first.read_bytes()
    with pytest.warns(UserWarning, match="moved to.*earlier-runs"):
        run(tmp_path, 3, **options)
    assert [(path.name, path.read_bytes()) for path in tmp_path.glob("earlier-runs/*/*")] == [(first.name, contents)]


@pytest.mark.filterwarnings("error")
def test_a_resumed_run_writes_over_its_own_files(tmp_path):
    for stop in (2, 4):
        trainer = make_trainer(dynchain, tmp_path, (stop, "iteration"))
        trainer.extend(extensions.snapshot(filename="latest", autoload=True), trigger=EVERY_STEP)
        for _ in range(2):
            trainer.extend(extensions.snapshot_object(model_of(trainer), "best"), trigger=EVERY_STEP)
        trainer.run()
    assert sorted(os.listdir(tmp_path)) == ["best", "latest"]


@pytest.mark.filterwarnings("error")
def test_thawing_freezing_and_a_hooks_new_rate_outlast_resumes(tmp_path):
    def weights(out, stop):
        trainer = make_trainer(dynchain, out, (stop, "iteration"))
        layer, decay = model_of(trainer).predictor, dynchain.optimizer_hooks.WeightDecay(0.1)
        trainer.updater.get_optimizer("main").add_hook(decay)
        layer.W.requires_grad = False

        def change(_):
            layer.W.requires_grad, layer.b.update_rule.enabled, decay.rate = True, False, 0.5

        trainer.extend(change, trigger=dynchain.training.triggers.ManualScheduleTrigger(2, "iteration"))
        trainer.extend(extensions.snapshot(autoload=True), trigger=EVERY_STEP)
        trainer.run()
        return layer.W.array.tolist(), layer.b.array.tolist()

    assert [weights(tmp_path / "broken", stop) for stop in (3, 4, 5)][-1] == weights(tmp_path / "whole", 5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("savefun", [dynchain.serializers.save_npz, dynchain.serializers.save_safetensors])
def test_a_batch_size_a_links_setting_and_a_removed_hook_outlast_resumes(tmp_path, savefun):
    def outcome(out, stop, batch_size=3, ratio=0):
        trainer = make_trainer(dynchain, out, (stop, "iteration"))
        model, updater = model_of(trainer), trainer.updater
        optimizer, iterator = updater.get_optimizer("main"), updater.get_iterator("main")
        optimizer.add_hook(dynchain.optimizer_hooks.WeightDecay(0.1))
        iterator.batch_size, model.ratio = batch_size, ratio

        def change(_):
            iterator.batch_size, model.ratio = 5, 0.25
            optimizer.remove_hook("WeightDecay")

        trainer.extend(change, trigger=dynchain.training.triggers.ManualScheduleTrigger(2, "iteration"))
        trainer.extend(extensions.snapshot(autoload=True, savefun=savefun), trigger=EVERY_STEP)
        trainer.run()
        return model.predictor.W.array.tolist(), iterator.batch_size, model.ratio

    assert [outcome(tmp_path / "broken", stop) for stop in (3, 4, 5)][-1] == outcome(tmp_path / "whole", 5)
    assert outcome(tmp_path / "whole", 6, 2, 0.5)[1:] == (2, 0.5)


class Noisy(dynchain.Chain):
    def __init__(self):
        super().__init__(
            norm=L.BatchNormalization(3, decay=0.99, initial_avg_mean=9, dtype="bfloat16"), out=L.Linear(2)
        )
        self.rng, self.scale, self.shift = numpy.random.default_rng(0), 1.0, 0.5

    def forward(self, x):
        return self.out(self.norm(x) * self.scale + self.shift * self.rng.normal(size=x.shape))


@pytest.mark.filterwarnings("error")
def test_a_links_generator_masters_and_numbers_and_a_rules_hook_outlast_resumes(tmp_path):
    def outcome(out, stop):
        trainer = make_trainer(dynchain, out, (stop, "iteration"))
        model_of(trainer).predictor = link = Noisy()
        trainer.updater.get_optimizer("main").setup(model_of(trainer))
        link.out.W.update_rule.add_hook(dynchain.optimizer_hooks.WeightDecay(0.1))

        def change(_):
            link.scale, link.shift = 2, numpy.float32(0.3)
            link.out.W.update_rule.remove_hook("WeightDecay")

        trainer.extend(change, trigger=dynchain.training.triggers.ManualScheduleTrigger(2, "iteration"))
        trainer.extend(extensions.snapshot(autoload=True), trigger=EVERY_STEP)
        trainer.run()
        return link.out.W.array.tolist(), link.norm.avg_mean.tolist()

    assert [outcome(tmp_path / "broken", stop) for stop in range(3, 8)][-1] == outcome(tmp_path / "whole", 7)


def test_a_hook_that_the_saved_run_added_is_missed_aloud(tmp_path):
    first, second = (make_trainer(dynchain, tmp_path, (stop, "iteration")) for stop in (1, 2))
    hook = dynchain.optimizer_hooks.GradientClipping(1)
    first.extend(lambda _: first.updater.get_optimizer("main").add_hook(hook))
    for trainer in first, second:
        trainer.extend(extensions.snapshot(autoload=True), trigger=EVERY_STEP)
    first.run()
    with pytest.warns(UserWarning, match="added the hook GradientClipping"):
        second.run()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["attribute", "persistent", "constant"])
@pytest.mark.parametrize("kind", ["count", "flag", "array", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_attribute_that_a_resume_loses_is_named(tmp_path, kind, way):
    def start(stop):
        trainer = make_trainer(dynchain, tmp_path, (stop, "iteration"))
        link = model_of(trainer).predictor
        zeros = dynchain.get_device(0 if kind == "gpu" else -1).xp.zeros((100, 100))
        link.seen = first = {"count": 0, "flag": False}.get(kind, zeros)
        if way == "persistent":
            link.register_persistent("seen")
        if way != "constant":
            trainer.extend(lambda _: setattr(link, "seen", first is False or first + 1))
        trainer.extend(extensions.snapshot(autoload=True), trigger=EVERY_STEP)
        return trainer

    start(1).run()
    with pytest.warns(UserWarning, match="main/predictor.seen") if way == "attribute" else contextlib.nullcontext():
        start(2).run()


def test_a_run_that_goes_back_leaves_the_later_snapshots_and_is_the_one_resumed(tmp_path):
    run(tmp_path, 6)
    with pytest.warns(UserWarning, match="earlier-runs"):
        run(tmp_path, 4, resume="snapshot_iter_2", n_retains=1)
    assert kept(next(tmp_path.glob("earlier-runs/*"))) == [3, 4]
    assert kept(tmp_path) == [4, 5, 6]
    assert run(tmp_path, 5, autoload=True) == [5]


@pytest.mark.parametrize("of_model", [False, True])
@pytest.mark.parametrize("writer", [snapshot_writers.SimpleWriter, snapshot_writers.ThreadQueueWriter])
def test_the_last_finite_snapshot_stays(tmp_path, of_model, writer):
    run(tmp_path / "many", 7, 3, of_model, n_retains=2, writer=writer())
    assert kept(tmp_path / "many") == [2, 6, 7]
    run(tmp_path / "one", 5, 3, of_model, filename="latest", writer=writer())
    assert sorted(os.listdir(tmp_path / "one")) == ["latest", "latest.last-finite"]
    if not of_model:
        for folder, options in (("many", {}), ("one", {"filename": "latest"})):
            with pytest.warns(UserWarning, match="holds NaN"):
                assert run(tmp_path / folder, 3, autoload=True, **options) == [3]


@pytest.mark.filterwarnings("error")
def test_a_models_snapshot_loads_as_a_model(tmp_path):
    run(tmp_path, 1, of_model=True, n_retains=1)
    serializers.load_npz(tmp_path / "snapshot_iter_1", model := L.Classifier(L.Linear(2)))
    assert model.predictor.W.shape == (2, 3)


@pytest.mark.parametrize(
    "save", [serializers.save_safetensors, functools.partial(serializers.save_hdf5, compression=1)]
)
def test_every_format_resumes(tmp_path, save):
    assert [run(tmp_path, stop, savefun=save, autoload=True, n_retains=1) for stop in (2, 3)] == [[1, 2], [3]]
    assert kept(tmp_path) == [3]


def test_a_damaged_snapshot_is_passed_over_but_never_for_a_fresh_start(tmp_path):
    run(tmp_path, 2)
    os.truncate(tmp_path / "snapshot_iter_2", 100)
    with pytest.warns(UserWarning, match="passes over.*snapshot_iter_2"):
        assert run(tmp_path, 2, autoload=True, condition=lambda: False) == [2]
    os.truncate(tmp_path / "snapshot_iter_1", 0)
    with pytest.raises(ValueError, match="damaged"):
        run(tmp_path, 2, autoload=True)


def test_what_a_kill_left_is_cleared_away(tmp_path):
    for folder, name in (("old", "snapshot_iter_9"), ("new", "snapshot_iter_9"), ("other", "model")):
        (path := tmp_path / f".partial-{folder}" / name).parent.mkdir()
        path.touch()
        for each in () if folder == "new" else (path, path.parent):
            os.utime(each, (0, 0))
    run(tmp_path, 1)
    assert sorted(os.listdir(tmp_path)) == [".partial-new", ".partial-other", "snapshot_iter_1"]


def test_a_queue_writer_makes_training_wait_for_a_slow_disk(tmp_path):
    disk, accepted, written = threading.Semaphore(0), threading.Semaphore(0), []
    writer = snapshot_writers.ThreadQueueWriter(task=lambda name, *_: disk.acquire() and written.append(name))
    training = threading.Thread(target=lambda: [(writer(i, tmp_path, {}), accepted.release()) for i in range(6)])
    training.start()
    try:
        assert [accepted.acquire(timeout=seconds) for seconds in (60, 60, 60, 0.2)] == [True, True, True, False]
    finally:
        disk.release(6)
        training.join()
        writer.finalize()
    assert written == list(range(6))


def fragile_trainer(out, place=None, period=1, device=-1):
    """It fails at `place` in the fourth iteration, which ends an epoch."""

    def at(name, result=None, iteration=3):
        if name == place and updater.iteration == iteration:
            raise OSError(name)
        return result

    def loss(x, t):
        return at("forward", model(x, t))

    def evaluate(x, t):
        at("evaluation", model(x, t), 4)

    dynchain.seed(0)
    data = list(zip(numpy.random.randn(6, 3).astype("f"), numpy.arange(6, dtype="i") % 2))
    noisy = dynchain.datasets.TransformDataset(
        data, lambda e: at("read", (e[0] + numpy.float32(numpy.random.rand()), e[1]))
    )
    model = L.Classifier(dynchain.Sequential(L.Linear(4), L.BatchNormalization(4), F.dropout, L.Linear(2)))
    optimizer = dynchain.optimizers.Adam(0.1).setup(model)
    optimizer.add_hook(lambda _: at("update"), "fails", "post")
    updater = dynchain.training.StandardUpdater(
        dynchain.iterators.SerialIterator(noisy, 3), optimizer, device=device, loss_func=loss
    )
    stop = dynchain.training.triggers.EarlyStoppingTrigger(EVERY_STEP, patience=9, max_trigger=(6, "iteration"))
    trainer = dynchain.training.Trainer(updater, stop, out)
    validation = dynchain.iterators.SerialIterator(noisy, 3, False)
    trainer.extend(extensions.Evaluator(validation, model, device=device, eval_func=evaluate))
    trainer.extend(lambda _: at("extension", None, 4))
    trainer.extend(extensions.ExponentialShift("alpha", 0.5))
    trainer.extend(extensions.LogReport(postprocess=lambda entry: entry.pop("elapsed_time"), log_name=None))
    trainer.extend(extensions.snapshot(snapshot_on_error=True, autoload=True), trigger=(period, "iteration"))
    return trainer


def outcome(trainer):
    trainer.run(show_loop_exception_msg=False)
    arrays = serializers.serialize(trainer)
    return {key: array.tolist() for key, array in arrays.items() if key not in ("_run", "_snapshot_elapsed_time")}


@pytest.mark.filterwarnings("ignore:EarlyStoppingTrigger")
@pytest.mark.parametrize(
    ("place", "period", "files", "device"),
    [
        ("read", 3, ["3"], -1),
        ("read", 9, ["3"], -1),
        ("forward", 9, ["3"], -1),
        pytest.param("forward", 9, ["3"], 0, marks=pytest.mark.gpu),
        ("update", 3, ["3", "3.failed"], -1),
        ("evaluation", 9, ["4"], -1),
        ("extension", 9, ["4"], -1),
    ],
)
def test_a_run_resumed_after_an_error_equals_an_unbroken_one(tmp_path, place, period, files, device):
    with dynchain.using_config("cudnn_deterministic", True):
        expected = outcome(fragile_trainer(tmp_path / "whole", None, period, device))
        with pytest.raises(OSError, match=place):
            outcome(fragile_trainer(tmp_path, place, period, device))
        assert sorted(path.name.rpartition("_")[2] for path in tmp_path.glob("snap*")) == files
        assert outcome(fragile_trainer(tmp_path, None, period, device)) == expected
