"""The benchmark's Chainer programs: they train on the CPU, and on a GPU `--compile` changes no loss."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.programs import __main__ as programs

BRIEFLY = ["--warm-up", "8", "--round", "1", "--rounds", "3"]
SMALLER = {
    "dcgan": ["--channels", "8", "--batchsize", "2"],
    "language_model": ["--units", "8", "--vocabulary", "16", "--bproplen", "3"],
    "resnet": ["--depth", "1", "--width", "4", "--side", "8"],
    "transformer": ["--lengths", "2", "--layers", "1", "--units", "8", "--vocabulary", "16"],
    "tree_network": ["--leaves", "3", "--units", "4"],
}


def test_they_run_on_the_cpu():
    folder = Path(programs.__file__).parent
    runs = [(str(folder / f"{name}.py"), ["--gpu", "-1", *BRIEFLY, *SMALLER[name]]) for name in programs.PROGRAMS]
    source = f"from dynchain import compat\nfor run in {runs}: compat.run_script(*run)"
    output = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
    assert [math.isfinite(json.loads(line)["loss"]) for line in output.splitlines()] == [True] * 5


@pytest.mark.gpu
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_compiling_changes_no_loss(name):
    eager, compiled = programs.timed(programs.warm_pairs([name], BRIEFLY + SMALLER[name])[name])
    assert compiled["loss"] == pytest.approx(eager["loss"], rel=2e-2)
    assert compiled["summary"].startswith("dynchain --compile: replayed")
