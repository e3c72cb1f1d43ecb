"""Training steps on the CPU: dynchain against Chainer 7.8.1 on the same NumPy, with PyTorch beside them.

tiny: forward and backward through 150 operations on (4, 4). mlp: 784-1000-1000-10, batch 100. conv: two stages of
convolution, batch norm and pooling on 32 images of 28x28. lstm: 2 layers of 128 units, 16 sequences of 30.
All but the first include an Adam update. Chainer needs an environment of its own, outside the checkout:

    python3.11 -m venv /somewhere/chainer
    /somewhere/chainer/bin/pip install numpy==VERSION 'setuptools<70' wheel protobuf==3.20.3
    /somewhere/chainer/bin/pip install --no-build-isolation chainer==7.8.1
"""

import argparse
import contextlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import numpy

from benchmarks.cpu_cases import CASES

LOSS_TOLERANCE, ROUNDS = 1e-3, 20


def start(python, framework, case, threads):
    settings = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    command, pipes = [python, "-m", "benchmarks.cpu_cases", framework, case], {"stdin": PIPE, "stdout": PIPE}
    return Popen(command, bufsize=0, cwd=Path(__file__).parents[1], env=os.environ | settings, **pipes)


def answer(process, request=""):
    process.stdin.write(request.encode())
    return json.loads(process.stdout.readline() or sys.exit(f"{' '.join(process.args)} failed"))


def rounds(pythons, case, options):
    """Of a process for each framework. They take turns, so that a busy spell of the machine falls on all alike."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(start(x, name, case, options.threads)) for name, x in pythons.items()}
        first = {name: answer(process) for name, process in processes.items()}
        if "chainer" in first:
            require_comparable(case, first["dynchain"], first["chainer"])
        return [[answer(each, f"{options.seconds / ROUNDS}\n") for each in processes.values()] for _ in range(ROUNDS)]


def require_comparable(case, ours, theirs):
    """One seed gives both the same weights, so the loss after an update checks the gradients too."""
    if ours["numpy"] != theirs["numpy"]:
        sys.exit(f"dynchain runs on NumPy {ours['numpy']} and Chainer on {theirs['numpy']}; they must be the same")
    if not numpy.allclose(ours["losses"], theirs["losses"], rtol=LOSS_TOLERANCE, atol=0):
        sys.exit(f"the losses of {case} differ: {ours['losses']} in dynchain, {theirs['losses']} in Chainer")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--chainer", metavar="PYTHON", type=os.path.abspath, help="a Python that has Chainer")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each process is timed")
    parser.add_argument("--repeats", type=int, default=3, help="processes for each cell")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}")
    if options.chainer and not os.path.isfile(options.chainer):
        parser.error(f"--chainer: there is no {options.chainer}")
    if options.threads == 1 and hasattr(os, "sched_setaffinity"):  # A shared machine's cores differ in speed.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    has_torch = importlib.util.find_spec("torch")
    pythons = {"dynchain": sys.executable, "chainer": options.chainer, "torch": has_torch and sys.executable}
    pythons = {framework: python for framework, python in pythons.items() if python}
    header = ["ms a step", *pythons, *[f"{peer} / dynchain" for peer in list(pythons)[1:]]]
    print(f"NumPy {numpy.__version__}, threads: {options.threads}\n")
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for case in options.cases or CASES:
        times = numpy.concatenate([rounds(pythons, case, options) for _ in range(max(options.repeats, 1))])
        cells = [f"{x:.2f}" for x in (*numpy.median(times, 0) * 1e3, *numpy.median(times[:, 1:] / times[:, :1], 0))]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
