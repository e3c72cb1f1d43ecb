import json
import struct

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.training import extensions
from tests.training.scenarios import make_trainer

EVERY_STEP = (1, "iteration")
ODD_KEYS = ["cost_$_per_$", "_hidden", "a b", "a_b", r"$\alpha$ {0} 100%"]


@pytest.mark.parametrize("own_iterator", [False, True])
def test_the_evaluator_counts_every_example_once(own_iterator):
    def measure(right):
        dynchain.report({"accuracy": dynchain.Variable(numpy.asarray(right.mean())), "right": (right > 0).sum()})
        dynchain.report({"all": len(right), "batches": (right.mean(), 1)})

    right = numpy.arange(101.0)[::-1].clip(0, 1)
    iterator = dynchain.iterators.SerialIterator(right, 100, False, False)
    source = ([(right[:100],), (right[100:],)], dynchain.Link(), lambda batch, _: batch)
    means = extensions.Evaluator(*source if own_iterator else (iterator, dynchain.Link()), eval_func=measure)()
    assert (means["accuracy"], means["right"] / means["all"], means["batches"]) == (100 / 101, 100 / 101, 0.5)


class Scores(dynchain.Link):
    def forward(self, x, t):
        return {
            "softmax": F.softmax_cross_entropy(x, t),
            "smoothed": F.softmax_cross_entropy(x, t, label_smoothing=0.1),
            "unnormalized": F.softmax_cross_entropy(x, t, normalize=False),
            "sigmoid": F.sigmoid_cross_entropy(x[:, 0], t),
            "binary": F.binary_accuracy(x[:, 0], t),
        } | ({"accuracy": F.accuracy(x, t, -1)} if self.has_accuracy else {})


@pytest.mark.parametrize("compiled", ["not", "step", "link"])
def test_the_evaluator_counts_every_label_once(place, compiled):
    draws = numpy.random.RandomState(0)
    x, t = draws.randn(12, 2, 3).astype("f"), draws.randint(-1, 2, (12, 3)).astype("i")
    t[:2], t[6:8, 1:] = -1, -1
    link = Scores()
    link.has_accuracy = place.name != "host_kernels"  # A replay on the host leaves out NumPy's own argmax.
    scores = dynchain.compile(link) if compiled == "link" else link

    def measure(x, t):
        dynchain.report(scores(x, t))

    step = dynchain.compile(measure, strict=place.route != "numpy") if compiled == "step" else measure
    iterator = dynchain.iterators.SerialIterator(dynchain.datasets.TupleDataset(x, t), 2, False, False)
    means = extensions.Evaluator(iterator, link, device=place.device, eval_func=step)()
    assert means == pytest.approx({key: float(mean) for key, mean in link(x, t).items()}, 1e-5)
    t[...] = -1
    assert set(extensions.Evaluator(iterator, link, device=place.device, eval_func=step)().values()) == {0}


def test_a_run_replaces_only_its_own_log_and_plot(tmp_path):
    def run(stop, resume=None):
        trainer = make_trainer(dynchain, tmp_path, (stop, "iteration"))
        trainer.extend(extensions.LogReport(trigger=EVERY_STEP))
        trainer.extend(extensions.PlotReport("main/loss", trigger=(3, "iteration")))
        trainer.extend(extensions.snapshot(filename=f"run{stop}"), trigger=(2, "iteration"))
        if resume:
            dynchain.serializers.load_npz(tmp_path / resume, trainer)
        trainer.run()
        return [len(json.loads(path.read_text())) for path in [*sorted(tmp_path.glob("*/*/log")), tmp_path / "log"]]

    assert (run(3), run(4, "run3"), run(5), run(6, "run3")) == ([3], [4], [4, 5], [4, 5, 6])
    assert len(list(tmp_path.glob("earlier-runs/*/plot.png"))) == 1


def test_the_log_is_whole_at_every_step_and_each_entry_is_written_once(tmp_path):
    class Counted(dict):
        encodings = 0

        def items(self):
            Counted.encodings += 1
            return super().items()

    def check(trainer):
        plain = [entry | {"probe": {"a": 1}} for entry in report.log]
        assert (tmp_path / "log").read_text() == json.dumps(plain, indent=4)
        if trainer.updater.iteration == 5:
            (tmp_path / "log").unlink()

    trainer = make_trainer(dynchain, tmp_path, (30, "iteration"))
    report = extensions.LogReport(trigger=EVERY_STEP, postprocess=lambda entry: entry.update(probe=Counted(a=1)))
    trainer.extend(report)
    trainer.extend(check)
    trainer.extend(lambda _: report.log[0].update(note="late"), trigger=(30, "iteration"))
    trainer.run()
    assert 30 <= Counted.encodings < 3 * 30
    assert json.loads((tmp_path / "log").read_text())[0]["note"] == "late"


def odd_trainer(out):
    trainer = make_trainer(dynchain, out, (2, "iteration"))
    trainer.extend(lambda t: dynchain.report(dict.fromkeys(ODD_KEYS, t.updater.iteration)))
    return trainer


def test_tensorboard_is_up_to_date_and_keeps_the_keys(tmp_path):
    event_type = pytest.importorskip("tensorboardX.proto.event_pb2").Event

    def check(trainer):
        (path,) = (tmp_path / "tensorboard").iterdir()
        data, events = path.read_bytes(), []
        while data:
            (size,) = struct.unpack_from("<Q", data)
            events.append(event_type.FromString(data[12 : 12 + size]))
            data = data[16 + size :]
        assert events[1].session_log.status == events[1].session_log.START
        assert events[-1].step == trainer.updater.iteration
        assert [value.tag for value in events[-1].summary.value][:-2] == ODD_KEYS

    trainer = odd_trainer(tmp_path)
    trainer.extend(extensions.TensorBoardReport(ODD_KEYS, EVERY_STEP))
    trainer.extend(check)
    trainer.run()


def test_a_plot_shows_keys_as_they_are(tmp_path):
    pytest.importorskip("matplotlib")

    def add_a_line(figure, axes, summary):
        drawn.append(axes)
        axes.axhline(label="$x^2$")

    trainer, drawn = odd_trainer(tmp_path), []
    trainer.extend(extensions.PlotReport(ODD_KEYS, ODD_KEYS[0], (2, "iteration"), add_a_line))
    trainer.run()
    texts = [(text.get_text(), text.get_parse_math()) for text in drawn[0].get_legend().get_texts()]
    assert texts == [*((key, False) for key in ODD_KEYS), ("$x^2$", True)]
