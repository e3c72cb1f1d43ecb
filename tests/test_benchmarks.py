"""The benchmark, on tiny models."""

import importlib
import math

import pytest

pytest.importorskip("torch")

import dynchain.functions as F
from benchmarks import __main__ as command
from benchmarks import (
    agreement,
    cpu,
    cpu_cases,
    dynchain_training,
    growth,
    measuring,
    scheduling,
    torch_training,
)
from benchmarks.workloads import SMALL


@pytest.mark.parametrize("model", SMALL)
def test_both_versions_of_a_model_agree(model):
    result = agreement.compare(SMALL[model], -1)
    assert result["agrees"] and result["gradient"] < 1e-3, result


def test_a_different_model_is_noticed(monkeypatch):
    monkeypatch.setattr(F, "relu", F.leaky_relu)
    assert not agreement.compare(SMALL["mlp"], -1)["agrees"]


@pytest.mark.parametrize("model", SMALL)
@pytest.mark.parametrize(
    ("side", "mode"), [(dynchain_training, "eager"), (dynchain_training, "compiled"), (torch_training, "eager")]
)
def test_steps_lower_the_loss(side, mode, model):
    training = side.Training(SMALL[model].for_checking(), mode, -1)
    training.precision = SMALL[model].precision
    with training.settings():
        assert training.step().item() > measuring.warm_up(training)["loss"]


@pytest.mark.parametrize("model", ["mlp", "lstm", "seq2seq"])
def test_both_versions_make_the_same_updates(model, monkeypatch):
    sides = dynchain_training, torch_training
    for side in sides:  # Large enough to show within three steps.
        monkeypatch.setattr(side, "WEIGHT_DECAY", 100.0)
        monkeypatch.setattr(side, "CLIPPING_NORM", 0.01)
    ours, theirs = (side.Training(SMALL[model].for_checking(), "eager", -1) for side in sides)
    agreement.copy_weights(ours.model, theirs.model)
    for _ in range(3):
        assert ours.step().item() == pytest.approx(theirs.step().item(), rel=1e-4)
    assert max(agreement.gradient_differences(ours.model, theirs.model).values()) < 1e-2


def test_a_model_that_torch_cannot_compile_is_graphed():
    options = command.parse(["pinn", "dit", "--small", "--no-check", "--frameworks", "torch"])
    options.modes = ["graph", "compile+graph"]
    planned = sorted((job.arguments["model"], job.arguments["mode"]) for job in command.plan(options))
    assert planned == [("dit", "compile+graph"), ("dit", "graph"), ("pinn", "graph")]


def test_the_command_prints_a_table(capsys):
    assert command.main(["mlp", "--small", "--seconds", "0.01", "--profile"]) == 0
    output = capsys.readouterr().out
    assert "mlp, both check: agree" in output and "steps on the host" in output
    name, eager, compiled, peer, *ratios = output.splitlines()[-1].strip("| ").split(" | ")
    assert name == "mlp"
    expected = [float(peer) / float(ours) for ours in (eager, compiled)]
    assert list(map(float, ratios)) == pytest.approx(expected, rel=0.05, abs=0.01)


def test_a_failure_is_reported_and_the_rest_goes_on():
    jobs = command.plan(command.parse(["mlp", "--small", "--no-check", "--frameworks", "dynchain", "--seconds", "0"]))
    jobs[0].arguments["model"] = "missing"
    results = dict(scheduling.run(jobs, 2, 100, 120))
    assert "KeyError: 'missing'" in results[jobs[0]]["log"] and "seconds" in results[jobs[1]]


def test_eager_rivals_are_timed_in_alternate_rounds(mocker):
    turn = mocker.spy(scheduling, "_take_turn")
    jobs = command.plan(command.parse(["mlp", "--small", "--no-check", "--modes", "eager", "--seconds", "0"]))
    jobs[1].arguments["framework"] = "dynchain"  # It starts sooner than PyTorch.
    assert all("seconds" in result for _, result in scheduling.run(jobs, 2, 100, 120))
    assert [call.args[0].job for call in turn.call_args_list] == jobs * 8


def test_a_slow_process_is_ended():
    jobs = command.plan(command.parse(["mlp", "--small", "--no-check", "--frameworks", "torch"]))
    assert [result["error"] for _, result in scheduling.run(jobs, 1, 100, 0)] == ["not ready after 0 s"]


@pytest.mark.parametrize("case", cpu_cases.CASES)
@pytest.mark.parametrize("framework", ["dynchain", "torch"])
def test_cpu_cases_take_a_step(framework, case):
    step = cpu_cases.CASES[case][framework == "torch"](importlib.import_module(framework))
    assert math.isfinite(step().item())


def test_the_cpu_comparison_wants_equal_losses_on_one_numpy():
    ours = {"numpy": "2.4", "losses": [2.0, 1.0]}
    cpu.require_comparable("mlp", ours, ours)
    for theirs in (ours | {"numpy": "1.19"}, ours | {"losses": [2.0, 1.1]}):
        with pytest.raises(SystemExit):
            cpu.require_comparable("mlp", ours, theirs)


def test_growth_runs_every_case(capsys):
    for function, _ in growth.CASES.values():
        function(4)
    growth.main(["deep_graph", "--scale", "0.01", "--repeats", "1"])
    assert "| deep graph | 50 |" in capsys.readouterr().out
