"""The benchmark's Chainer programs: they train on the CPU, and on a GPU `--compile` changes no loss."""

import json
import math
import re
import subprocess
import sys

import pytest

from benchmarks.programs import __main__ as programs

BRIEFLY = ["--warm-up", "8", "--round", "1", "--rounds", "3"]
ON_THE_CPU = ["--gpu", "-1", *BRIEFLY]
SMALLER = {
    "dcgan": ["--channels", "8", "--batchsize", "2"],
    "language_model": ["--units", "8", "--vocabulary", "16", "--bproplen", "3"],
    "resnet": ["--depth", "1", "--width", "4", "--side", "8"],
    "transformer": ["--lengths", "2", "--layers", "1", "--units", "8", "--vocabulary", "16"],
    "tree_network": ["--leaves", "3", "--units", "4"],
}
WHOLE_STEPS = [(str(programs.FOLDER / "whole.py"), [name, *ON_THE_CPU, *SMALLER[name]]) for name in programs.WHOLE]
ROOT = programs.FOLDER.parents[1]


def output_of(scripts, inside="contextlib.nullcontext()"):
    """Each is run in turn, in one process."""
    source = f"""
import contextlib, dynchain.compat, tests.host.runner
for script in {scripts}:
    with {inside}:
        dynchain.seed(0)
        dynchain.compat.run_script(*script)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, cwd=ROOT)
    assert not done.returncode, done.stderr
    return done


def test_they_run_on_the_cpu_and_their_whole_steps_train_alike():
    scripts = [(str(programs.FOLDER / f"{name}.py"), ON_THE_CPU + SMALLER[name]) for name in programs.PROGRAMS]
    losses = [json.loads(line)["loss"] for line in output_of(scripts + WHOLE_STEPS).stdout.splitlines()]
    assert all(map(math.isfinite, losses)) and losses[5:] == losses[:4]


@pytest.mark.host_kernels
def test_the_whole_steps_are_replayed():
    summaries = output_of(WHOLE_STEPS, "tests.host.runner.noting_builds()").stderr.splitlines()
    assert [replayed_whole(each) >= 7 for each in summaries] == [True] * 4


def replayed_whole(summary):
    return int(re.search(r"one whole step: replayed (\d+) of 11 calls", summary)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_compiling_changes_no_loss(name):
    eager, compiled, *whole = programs.timed(programs.warm_runs([name], BRIEFLY + SMALLER[name])[name])
    assert compiled["loss"] == pytest.approx(eager["loss"], rel=2e-2)
    assert compiled["summary"].startswith("dynchain --compile: replayed")
    for each in whole:
        assert each["loss"] == pytest.approx(eager["loss"], rel=2e-2) and replayed_whole(each["summary"]) >= 7
