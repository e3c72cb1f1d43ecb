"""The step of `llama1b` in bfloat16, in float8, and under memory limits, against torch.compile in a CUDA graph.

Each has a process of its own, as in `python -m benchmarks`, and all start from the same weights. The timed steps
themselves are checked: their first loss, and how far one update lowers it, must be those of PyTorch in bfloat16.
"""

import argparse
import dataclasses
import os
import signal
import sys

from benchmarks import scheduling, workloads
from benchmarks.__main__ import MODES, describe, hardware
from dynchain.backends import cuda

MODEL = "llama1b"
# Gradients and activations take turns in one block of memory, so there are two ways to read "half of the activations".
# A limit that cannot be met is raised to the least that can.
LIMITS = {
    "half beyond the gradients": lambda usual: (usual["step_bytes"] + usual["gradient_bytes"]) // 2,
    "half of all, or the least": lambda usual: usual["step_bytes"] // 2,
}
# Relative differences of the first loss, and of its fall in the first update.
TOLERANCES = {"first loss": 2e-3, "fall": 0.1}


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the benchmark itself")
    parser.add_argument("--device", type=int, help="a GPU's number, or -1 for the CPU (default: 0, or with --small -1)")
    parser.add_argument("--torch-modes", nargs="*", help="default: compile+graph, or on the CPU eager")
    parser.add_argument("--profile", action="store_true", help="show where each step spends its time")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that may warm up at once")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each step is timed")
    parser.add_argument("--limit", type=float, default=480, help="seconds that a process may take to warm up")
    options = parser.parse_args(arguments)
    if options.device is None:
        options.device = -1 if options.small else 0
    if options.device >= 0 and not cuda.available:
        parser.error("there is no GPU (`dynchain info` says why); --small runs on the CPU")
    if options.torch_modes is None:
        options.torch_modes = ["compile+graph" if options.device >= 0 else "eager"]
    known = [mode for mode in MODES["torch"] if options.device >= 0 or "graph" not in mode]
    if unknown := set(options.torch_modes) - set(known):
        parser.error(f"PyTorch's modes on this device are {', '.join(known)}, got {', '.join(sorted(unknown))}")
    return options


@dataclasses.dataclass(eq=False)
class Step(scheduling.Job):
    """`kind` is a precision, or one of `LIMITS`."""

    kind: str = ""


def plan(options):
    """The first jobs, of which the slowest to warm up lead. Those with limits follow from dynchain's in bfloat16."""
    shared = {name: getattr(options, name) for name in ("device", "small", "seconds", "profile")}

    def job(framework, mode, kind, share=1, **changes):
        arguments = {"model": MODEL, "framework": framework, "mode": mode, "steps": 0, **shared, **changes}
        return Step(arguments, workloads.FULL[MODEL].gib * share, cold=False, kind=kind)

    def limited(usual):
        # No call of these is eager. On the CPU a step holds nothing, and a limit has no effect.
        return [within(kind, of(usual) or 1) for kind, of in LIMITS.items()]

    def within(kind, limit):
        step = job("dynchain", "compiled", kind, 0.75, memory_limit=limit)
        step.sequels = lambda result: [within(kind, result["least"])] if "least" in result else []
        return step

    precisions = "float8", "bfloat16"
    theirs = [job("torch", mode, kind, 0.875, precision=kind) for mode in options.torch_modes for kind in precisions]
    float8, usual = (job("dynchain", "compiled", kind, precision=kind) for kind in precisions)
    usual.sequels = limited
    return [*theirs[:2], usual, float8, *theirs[2:]]


def agrees(result, reference):
    (first, second, *_), (expected, next_expected, *_) = result["losses"], reference["losses"]
    differences = {"first loss": first / expected - 1, "fall": (first - second) / (expected - next_expected) - 1}
    return all(abs(differences[name]) <= bound for name, bound in TOLERANCES.items())


def fastest(timed):
    """By (framework, kind of step), the fastest of the results, which are listed with those."""
    return dict(sorted(timed, key=lambda item: -item[1]["seconds"]))


def steps_table(timed):
    best = fastest(timed)
    reference = best.get(("torch", "bfloat16"), best.get(("dynchain", "bfloat16")))
    yield "step", "ms", "peak MiB", "MiB in the graph", "limit, MiB", "first losses", "check"
    yield "---", "--:", "--:", "--:", "--:", "---", "---"
    for (framework, kind), result in sorted(timed, key=lambda item: item[0]):
        sizes = [
            f"{result[key] / 2**20:.0f}" if result.get(key) else "" for key in ("peak_bytes", "step_bytes", "limit")
        ]
        losses = ", ".join(f"{loss:.4f}" for loss in result["losses"][:3])
        verdict = "" if reference in (None, result) else "agrees" if agrees(result, reference) else "DISAGREES"
        yield f"{framework} {result['mode']}, {kind}", f"{result['seconds'] * 1e3:.2f}", *sizes, losses, verdict


def ratios_table(timed):
    seconds = {name: result["seconds"] for name, result in fastest(timed).items()}
    yield MODEL, "measured"
    yield "---", "--:"
    for ours, theirs in ("bfloat16", "bfloat16"), ("float8", "bfloat16"), ("float8", "float8"):
        if ("dynchain", ours) in seconds and ("torch", theirs) in seconds:
            ratio = seconds["torch", theirs] / seconds["dynchain", ours]
            yield f"PyTorch's time in {theirs} over dynchain's in {ours}", f"{ratio:.2f}"
    for kind in LIMITS:
        if ("dynchain", kind) in seconds:
            added = seconds["dynchain", kind] / seconds["dynchain", "bfloat16"] - 1
            yield f"time added by a memory limit of {kind}", f"{added:.1%}"


def main(arguments=None):
    options = parse(arguments)
    machine, gib = hardware(options.device)
    timed, failed = [], False
    try:
        for job, result in scheduling.run(plan(options), options.jobs, gib, options.limit):
            if "least" in result:
                continue
            framework, mode, kind = job.arguments["framework"], job.arguments["mode"], job.kind
            print(f"{framework} {mode}, {kind}: {describe(mode, result)}", flush=True)
            if "error" in result:
                failed = True
                continue
            timed.append(((framework, kind), result | {"mode": mode, "limit": job.arguments.get("memory_limit")}))
            if kind == "float8" and "explanation" in result:
                print(result["explanation"], flush=True)
    finally:  # An interrupted run still shows what it has.
        steps = list(steps_table(timed))
        print(f"\nOn {machine}:")
        for table in steps, ratios_table(timed):
            print("", *[f"| {' | '.join(row)} |" for row in table], sep="\n")
    return int(failed or any(row[-1] == "DISAGREES" for row in steps))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` leaves no worker behind.
    sys.exit(main())
