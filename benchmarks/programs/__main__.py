"""Times each program unchanged, under `dynchain run` with and without `--compile`, and its training rewritten as
one whole compiled step. Other options go to the programs.

They warm up side by side. A program's runs then take turns at their rounds, since a host's speed keeps changing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

WHOLE = ("dcgan", "language_model", "resnet", "transformer")
PROGRAMS = (*WHOLE, "tree_network")
FOLDER = Path(__file__).parent


class Run:
    """One program's process."""

    def __init__(self, name, script, options):
        self._name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "dynchain", "run", *script, "--waits", *options]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, text=True)

    def wait(self):
        """For the end of its warm-up, or of a round."""
        self._line = self._process.stdout.readline()

    def take_turn(self):
        """False if it has no more rounds."""
        if has_more := self._line == "ready\n":
            print(file=self._process.stdin, flush=True)
            self.wait()
        return has_more

    def figures(self):
        """The program's own, and as 'summary' the last line that dynchain wrote."""
        self._process.communicate()
        with self._log:
            self._log.seek(0)
            errors = self._log.read()
        if self._process.returncode:
            raise RuntimeError(f"{self._name} failed:\n{errors}")
        return json.loads(self._line) | {"summary": "".join(errors.splitlines()[-1:])}


def scripts(name):
    program = FOLDER / f"{name}.py"
    return [[program], ["--compile", program], *[[FOLDER / "whole.py", name]] * (name in WHOLE)]


def warm_runs(names, options):
    """For each program, its runs without and with `--compile`, and as one whole step if it can be one."""
    by_name = {name: [Run(name, script, options) for script in scripts(name)] for name in names}
    for runs in by_name.values():
        for run in runs:
            run.wait()
    return by_name


def timed(runs):
    """The figures of each."""
    while sum(run.take_turn() for run in runs):
        pass
    return [run.figures() for run in runs]


def row(name, figures):
    eager, compiled, *whole = (each["seconds"] * 1e3 for each in figures)
    cells = [name, f"{eager:.2f}", f"{compiled:.2f}", f"{eager / compiled:.2f}"]
    cells += [f"{whole[0]:.2f}", f"{compiled / whole[0]:.2f}"] if whole else ["", ""]
    cells += [f"{figures[1]['warm_up']:.1f}", ", ".join(f"{each['loss']:.4f}" for each in figures)]
    return f"| {' | '.join(cells)} |"


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    known, options = parser.parse_known_args(arguments)
    times = "eager, ms | `--compile`, ms | ratio | whole step, ms | `--compile` over whole"
    print(f"| program | {times} | warm-up, s | early losses |\n|---|--:|--:|--:|--:|--:|--:|---|")
    for name, runs in warm_runs(known.only, options).items():
        print(row(name, figures := timed(runs)))
        print(*[each["summary"] for each in figures[1:]], sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main()
