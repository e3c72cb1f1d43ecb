"""Times each program unchanged, under `dynchain run` with and without `--compile`. Other options go to the programs.

They warm up side by side. A program's two runs then take turns at their rounds, since a host's speed keeps changing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = ("dcgan", "language_model", "resnet", "transformer", "tree_network")


class Run:
    """One program's process."""

    def __init__(self, name, compiles, options):
        self._name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "dynchain", "run", *["--compile"] * compiles]
        command += [Path(__file__).with_name(f"{name}.py"), "--waits", *options]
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


def warm_pairs(names, options):
    """For each program, its runs without and with `--compile`."""
    pairs = {name: [Run(name, compiles, options) for compiles in (False, True)] for name in names}
    for pair in pairs.values():
        for run in pair:
            run.wait()
    return pairs


def timed(pair):
    """The figures of both runs."""
    while sum(run.take_turn() for run in pair):
        pass
    return [run.figures() for run in pair]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    known, options = parser.parse_known_args(arguments)
    print("| program | eager, ms | `--compile`, ms | ratio | warm-up, s | early losses |\n|---|--:|--:|--:|--:|---|")
    for name, pair in warm_pairs(known.only, options).items():
        eager, compiled = timed(pair)
        before, after = eager["seconds"] * 1e3, compiled["seconds"] * 1e3
        losses = f"{eager['loss']:.4f}, {compiled['loss']:.4f}"
        print(f"| {name} | {before:.2f} | {after:.2f} | {before / after:.2f} | {compiled['warm_up']:.1f} | {losses} |")
        print(compiled["summary"], file=sys.stderr)


if __name__ == "__main__":
    main()
