import io
import math
import re
import struct

import numpy
import pytest

import dynchain
from dynchain import training
from dynchain.training import extensions, triggers
from tests.training import scenarios
from tests.training.scenarios import make_trainer, model_of


class Recorder(training.Extension):
    def __init__(self, label, priority, events):
        self.label, self.priority, self.events = label, priority, events

    def initialize(self, trainer):
        self.events.append(f"initialize {self.label}")

    def __call__(self, trainer):
        self.events.append(f"call {self.label} {trainer.updater.iteration}")
        if trainer.updater.iteration:
            raise ZeroDivisionError

    def on_error(self, trainer, exc, tb):
        self.events.append(f"error {self.label}")
        raise KeyError

    def finalize(self):
        self.events.append(f"finalize {self.label}")


def test_order_of_calls_when_the_loop_fails(tmp_path):
    trainer, events = make_trainer(dynchain, tmp_path), []
    trainer.extend(Recorder("a", 1, events), call_before_training=True)
    trainer.extend(Recorder("b", 2, events))
    with pytest.raises(ZeroDivisionError):
        trainer.run(show_loop_exception_msg=False)
    expected = "initialize b, initialize a, call a 0, call b 1, error b, error a, finalize b, finalize a"
    assert ", ".join(events) == expected
    assert trainer.get_extension("Recorder_1").label == "b"


def test_misuse(tmp_path):
    trainer = make_trainer(dynchain, tmp_path, (1, "iteration"))
    with pytest.raises(RuntimeError, match="not started"):
        _ = trainer.elapsed_time
    with pytest.raises(ValueError, match="reserved"):
        trainer.extend(print, "training")
    with pytest.raises(ValueError, match="no extension named 'x'"):
        trainer.get_extension("x")
    with pytest.raises(ValueError, match="'epochs'"):
        trainer.extend(print, trigger=(1, "epochs"))
    with pytest.raises(AttributeError, match="learning_rate"):
        extensions.ExponentialShift("learning_rate", 0.5).initialize(trainer)
    trainer.run()
    with pytest.raises(RuntimeError, match="already finished"):
        trainer.run()


def test_converters_get_the_kind_of_device_they_expect(tmp_path):
    seen = []

    def convert(batch, device):
        seen.append(device)
        return dict(zip(("x", "t"), dynchain.dataset.concat_examples(batch)))

    for converter in (convert, dynchain.dataset.converter()(convert)):
        model = model_of(make_trainer(dynchain, tmp_path))
        arguments = {"converter": converter, "input_device": "@numpy", "loss_func": lambda x, t, m=model: m(x, t)}
        make_trainer(dynchain, tmp_path, **arguments).updater.update()
    assert seen == [-1, dynchain.get_device(-1)]


def test_nan_is_never_the_best_value(tmp_path):
    trainer, fired = make_trainer(dynchain, tmp_path, (4, "iteration")), []
    trainer.extend(lambda t: dynchain.report({"v": [math.nan, 2, 3, 1][t.updater.iteration - 1]}))
    trainer.extend(lambda t: fired.append(t.updater.iteration), trigger=triggers.MinValueTrigger("v", (1, "iteration")))
    trainer.run()
    assert fired == [2, 4]


def test_time_trigger(mocker):
    trigger = triggers.TimeTrigger(2)
    assert [trigger(mocker.Mock(elapsed_time=now)) for now in (1, 2.5, 3, 4.1)] == [False, True, False, True]


def test_cosine_with_warm_up(tmp_path):
    rates, shift = [], extensions.CosineShift("lr", 8, target=0.02, warmup_iter=2)
    scenarios.trainer_with_shifts(dynchain, tmp_path, [shift], rates).run()
    cosine = 0.02 + 0.08 * numpy.cos(numpy.arange(7) * numpy.pi / 12) ** 2
    numpy.testing.assert_allclose(rates, [0, 0.05, *cosine, 0.02])


def test_fail_on_non_number(tmp_path):
    trainer = make_trainer(dynchain, tmp_path)
    model_of(trainer).predictor.b.array[0] = numpy.inf
    with pytest.raises(RuntimeError, match="/predictor/b"):
        extensions.FailOnNonNumber()(trainer)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def console_output(out, folder):
    trainer = make_trainer(dynchain, folder, (40, "iteration"))
    trainer.extend(extensions.LogReport(trigger=(20, "iteration"), log_name=None))
    trainer.extend(extensions.PrintReport(["iteration", "absent", "main/loss"], out=out))
    trainer.extend(extensions.ProgressBar(update_interval=1, out=out))
    trainer.run()
    return out.getvalue()


def test_log_files_get_few_plain_lines(tmp_path):
    text = console_output(io.StringIO(), tmp_path)
    assert not set(text) & {"\033", "\r"}
    lines = text.splitlines()
    assert lines[0] == "iteration   absent      main/loss"
    assert [line[:26] for line in lines if line[0].isdigit()] == [f"{n}{'':22}0." for n in (20, 40)]
    assert sum(line.startswith("total [") for line in lines) == 10


def test_terminal_bar_fits_and_is_erased(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    text = console_output(Terminal(), tmp_path)
    assert text.count("\033[3A") == 40 and text.endswith("\033[J")
    assert max(map(len, re.sub(r"\033\[\d*\w", "", text).splitlines())) < 50


def test_notebook_bar_stays_on_one_line(tmp_path):
    text = console_output(Notebook(), tmp_path)
    assert "\033" not in text and text.count("\n") == 3 and text.count("\rtotal [") == 40


def test_evaluator_alone_runs_in_test_mode(tmp_path, capsys):
    data = [1.0, 2.0, 6.0]

    def evaluate(x):
        dynchain.report({"x": (x.mean(), len(x)), "modes": dynchain.config.train + dynchain.config.enable_backprop})

    iterator = dynchain.iterators.SerialIterator(data, 2, repeat=False)
    evaluator = extensions.Evaluator(iterator, dynchain.Link(), eval_func=evaluate, progress_bar=True)
    assert evaluator() == evaluator() == {"x": 3.0, "modes": 0}
    assert "validation [" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="repeat=False"):
        extensions.Evaluator(dynchain.iterators.SerialIterator(data, 2), dynchain.Link())


def test_graph_is_dumped_once(tmp_path):
    trainer = scenarios.full_trainer(dynchain, tmp_path)
    trainer.run()
    assert "W: (2, 3)" in (tmp_path / "cg.dot").read_text()
    assert not dynchain.config.keep_graph_on_report and trainer.observation["main/loss"].creator is None


@pytest.mark.parametrize("device", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_plots_show_the_log_and_leave_training_alone(tmp_path, device):
    pytest.importorskip("matplotlib")
    plain = make_trainer(dynchain, tmp_path, device=device)
    plain.run()
    trainer, drawn = make_trainer(dynchain, tmp_path, device=device), []
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PlotReport("main/loss", "epoch", postprocess=lambda f, a, s: drawn.append(a.lines[0])))
    trainer.extend(extensions.VariableStatisticsPlot(model_of(trainer), 4, trigger=(3, "epoch")))
    trainer.run()
    assert drawn[-1].get_xydata().tolist() == [[e["epoch"], e["main/loss"]] for e in scenarios.log_of(trainer)]
    for name in ("plot.png", "statistics.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert (model_of(trainer).predictor.W.array == model_of(plain).predictor.W.array).all()


def test_tensorboard_has_the_values_of_the_log(tmp_path):
    event_type = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    trainer = make_trainer(dynchain, tmp_path)
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.TensorBoardReport())
    trainer.run()
    points = {}
    for path in (tmp_path / "tensorboard").iterdir():
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = event_type.FromString(data[12 : 12 + size]), data[16 + size :]
            points.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "main/loss")
    assert points == pytest.approx({entry["iteration"]: entry["main/loss"] for entry in scenarios.log_of(trainer)})


@pytest.mark.gpu
def test_gpu_log_equals_the_cpu_log(tmp_path):
    logs = []
    for device, converter in ((-1, dynchain.dataset.concat_examples), (0, dynchain.dataset.ConcatWithAsyncTransfer())):
        trainer = make_trainer(dynchain, tmp_path, device=device, converter=converter)
        model, data = model_of(trainer), trainer.updater.get_iterator("main").dataset
        trainer.extend(extensions.Evaluator(dynchain.iterators.SerialIterator(data, 2, False), model, device=device))
        trainer.extend(extensions.ParameterStatistics(model))
        trainer.extend(extensions.MicroAverage("main/accuracy", "main/loss", "ratio"))
        trainer.extend(extensions.FailOnNonNumber())
        trainer.extend(extensions.LogReport())
        trainer.run()
        logs.append(scenarios.log_of(trainer)[-1])
    assert logs[1] == pytest.approx(logs[0], abs=1e-5)


def train_in_parallel(make_updater, rate, out):
    dynchain.seed(0)
    x, t = numpy.random.randn(8, 3).astype("f"), numpy.arange(8, dtype="i") % 2
    model = dynchain.links.Classifier(dynchain.links.Linear(2, initialW=dynchain.initializers.Normal()))
    optimizer = dynchain.optimizers.MomentumSGD(rate).setup(model)
    training.Trainer(make_updater(list(zip(x, t)), optimizer), (4, "iteration"), out).run()
    return dynchain.backends.cuda.to_cpu(model.predictor.W.array)


@pytest.mark.parametrize("device", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_parallel_updaters_equal_one_large_batch(tmp_path, device):
    def batches(data, size):
        return dynchain.iterators.SerialIterator(data, size, shuffle=False)

    def in_one_process(data, optimizer):
        return training.ParallelUpdater(batches(data, 4), optimizer, devices={"other": device, "main": -1})

    def in_two_processes(data, optimizer):
        iterators = [batches(data[::2], 2), batches(data[1::2], 2)]
        with pytest.warns(UserWarning, match="lr is now 0.05"):
            return training.updaters.MultiprocessParallelUpdater(iterators, optimizer, devices=[device, device])

    expected = train_in_parallel(lambda data, o: training.StandardUpdater(batches(data, 4), o), 0.1, tmp_path)
    numpy.testing.assert_allclose(train_in_parallel(in_one_process, 0.05, tmp_path), expected, atol=1e-6)
    numpy.testing.assert_allclose(train_in_parallel(in_two_processes, 0.1, tmp_path), expected, atol=1e-6)
