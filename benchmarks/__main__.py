"""Training steps of dynchain against PyTorch, in one run.

Each model is checked first: from the same weights, both frameworks must give the same loss and gradients.
Every mode then runs in a process of its own. The processes warm up side by side, and are timed one at a time with the
others suspended. Warming up includes tuning, and is what the start-up times measure, so `--jobs 1` gives the steadiest
figures. Ratios are the fastest peer's time over dynchain's, and for memory dynchain's over the peer's.
"""

import argparse
import math
import os
import signal
import sys

from benchmarks import scheduling, workloads
from dynchain.backends import cuda

MODES = {
    "dynchain": ("eager", "compiled"),
    "torch": workloads.TORCH_MODES + workloads.FURTHER_TORCH_MODES,
    "jax": ("jit",),
}
ONLY_IF_NAMED = workloads.FURTHER_TORCH_MODES + MODES["jax"]
COLUMNS = [(framework, mode) for framework, modes in MODES.items() for mode in modes]
PEERS = {"eager": [("torch", "eager")], "compiled": [column for column in COLUMNS if column[0] != "dynchain"]}
# What stands in for PyTorch's modes on a model that torch.compile refuses.
UNCOMPILED = {mode: "graph" if "graph" in mode else "eager" for mode in MODES["torch"] if "compile" in mode}


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    modes = list(dict.fromkeys(mode for _, mode in COLUMNS))
    known = ", ".join(workloads.FULL)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {known} (default: all but llama1b)")
    usual_modes = [mode for mode in modes if mode not in ONLY_IF_NAMED]
    parser.add_argument(
        "--modes", nargs="+", choices=modes, help=f"default: {', '.join(usual_modes)}; on the CPU the first two"
    )
    parser.add_argument("--frameworks", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--device", type=int, help="a GPU's number, or -1 for the CPU (default: 0, or with --small -1)")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--profile", action="store_true", help="show where dynchain's steps spend their time")
    parser.add_argument("--bounds", action="store_true", help="show each step's time beside the least that it could be")
    parser.add_argument("--no-check", action="store_true", help="skip the comparison of losses and gradients")
    parser.add_argument("--keep-caches", action="store_true", help="let the compilers reuse what earlier runs built")
    parser.add_argument("--in-turns", action="store_true", help="time all a model's modes in alternate rounds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that may warm up at once")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each mode is timed")
    parser.add_argument("--steps", type=int, default=0, help="run this many more, and show how much memory has grown")
    parser.add_argument("--limit", type=float, default=240, help="seconds that a process may take to warm up")
    options = parser.parse_args(arguments)
    if unknown := set(options.models) - set(workloads.FULL):
        parser.error(f"no model is called {', '.join(sorted(unknown))}; there are {known}")
    usual = [model for model, workload in workloads.FULL.items() if not workload.is_large]
    options.models = list(dict.fromkeys(options.models or usual))
    if options.device is None:
        options.device = -1 if options.small else 0
    options.modes = options.modes or (usual_modes if options.device >= 0 else MODES["dynchain"])
    if options.device < 0 and any("graph" in mode for mode in options.modes):
        parser.error("the graph modes need a GPU")
    if options.device >= 0 and not cuda.available:
        parser.error("there is no GPU (`dynchain info` says why); --small and --device -1 run on the CPU")
    return options


def plan(options):
    """The checks, and then the jobs that take longest to warm up."""
    shared = {name: getattr(options, name) for name in ("device", "small", "seconds", "profile", "steps")}
    columns = [column for column in COLUMNS if column[0] in options.frameworks and column[1] in options.modes]
    jobs = []
    for model in options.models:
        wanted = [column for column in columns if column[0] != "jax" or workloads.FULL[model].in_jax]
        if not workloads.FULL[model].torch_compiles:
            wanted = list(dict.fromkeys((framework, UNCOMPILED.get(mode, mode)) for framework, mode in wanted))
        for framework, mode in [("both", "check")] * (not options.no_check) + wanted:
            # A check has a small batch, and torch.compile keeps fewer activations.
            share = 0.3 if mode == "check" else 0.6 if framework == "torch" and "compile" in mode else 1
            gib = max(workloads.FULL[model].gib * (1 if workloads.FULL[model].is_large else share), 2)
            arguments = {"model": model, "framework": framework, "mode": mode, **shared}
            contest = model if mode == "eager" or (options.in_turns and mode != "check") else None
            cold = "compile" in mode and not options.keep_caches
            jobs.append(scheduling.Job(arguments, gib, cold, contest=contest))
    jobs.sort(key=lambda job: (job.arguments["mode"] != "check", -job.gib * (1 + job.cold)))
    if options.bounds:
        arguments = {name: getattr(options, name) for name in ("models", "device", "small")}
        jobs.append(scheduling.Job(arguments, 4, cold=False, module="benchmarks.bounds"))
    return jobs


def hardware(device):
    """Its name, and the GiB that the workers may share."""
    if device < 0:
        return f"{os.cpu_count()} CPU cores", math.inf
    card = cuda.cupy.cuda.runtime.getDeviceProperties(device)
    return card["name"].decode(), 0.95 * card["totalGlobalMem"] / 2**30


def describe(mode, result):
    if "error" in result:
        return f"FAILED, {result['error']}\n{result['log']}"
    if mode == "check":
        differences = f"loss {result['loss']:.1e}, gradients {result['gradient']:.1e} at {result['worst']}"
        return f"{'agree' if result['agrees'] else 'DISAGREE'} (relative differences: {differences})"
    if mode == "bounds":
        return ", ".join(
            f"{name} {rate / 1e9:,.0f} G{'B' if name == 'copy' else 'FLOP'}/s" for name, rate in result["rates"].items()
        )
    memory = f"{result['peak_bytes'] / 2**20:.0f} MiB, " if result["peak_bytes"] else ""
    line = f"{result['seconds'] * 1e3:.3f} ms, {memory}warm after {result['start_seconds']:.1f} s"
    line += f" at loss {result['loss']:.4f}"
    if "growth_bytes" in result:
        line += f", grown by {result['growth_bytes']} bytes"
    return f"{line}\n{result['profile']}\n{result['log']}" if result["profile"] else line


def cell(result, key, scale, digits):
    if result is None or ("error" not in result and result[key] is None):
        return ""
    return "failed" if "error" in result else f"{result[key] * scale:.{digits}f}"


def ratio(results, mode, key, peers):
    """dynchain's `mode` against the fastest of the columns `peers` that have such a figure."""
    ours = results.get(("dynchain", mode), {})
    timed = [result for peer in peers if (result := results.get(peer, {})).get(key)]
    if not timed or not ours.get(key):
        return ""
    theirs = min(timed, key=lambda result: result["start_seconds" if key == "start_seconds" else "seconds"])
    return f"{ours[key] / theirs[key] if key == 'peak_bytes' else theirs[key] / ours[key]:.2f}"


def table(title, by_model, key, scale, digits, peers):
    columns = [column for column in COLUMNS if any(column in results for results in by_model.values())]
    header = [title, *[f"{framework} {mode}" for framework, mode in columns], *[f"ratio, {mode}" for mode in peers]]
    rows = [header, ["---"] + ["--:"] * (len(header) - 1)]
    for model, results in by_model.items():
        checked = results.get(("both", "check"), {}).get("agrees")
        label = model + {True: "", False: " (DISAGREES)", None: " (not checked)"}[checked]
        cells = [cell(results.get(column), key, scale, digits) for column in columns]
        rows.append([label, *cells, *[ratio(results, mode, key, peers[mode]) for mode in peers]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def bounds_table(by_model, bounds):
    yield "least time", "GFLOP", "MB", "ms", "dynchain compiled, ms", "share", "fastest peer, ms", "share"
    yield "---", *["--:"] * 7
    for model, bound in bounds.items():
        cells = [cell(bound, *style) for style in (("operations", 1e-9, 1), ("bytes", 1e-6, 1), ("seconds", 1e3, 3))]
        for columns in [("dynchain", "compiled")], PEERS["compiled"]:
            times = [result["seconds"] for each in columns if "seconds" in (result := by_model[model].get(each, {}))]
            cells += [f"{min(times) * 1e3:.3f}", f"{bound['seconds'] / min(times):.0%}"] if times else ["", ""]
        yield model, *cells


def main(arguments=None):
    options = parse(arguments)
    name, gib = hardware(options.device)
    by_model, bounded = {model: {} for model in options.models}, {}
    print(f"On {name}:", flush=True)
    try:
        for job, result in scheduling.run(plan(options), options.jobs, gib, options.limit):
            if job.module == "benchmarks.bounds":
                bounded = result
                print(f"peaks: {describe('bounds', result)}", flush=True)
                continue
            model, framework, mode = (job.arguments[key] for key in ("model", "framework", "mode"))
            by_model[model][framework, mode] = result
            print(f"{model}, {framework} {mode}: {describe(mode, result)}", flush=True)
    finally:  # An interrupted run still shows what it has.
        print(f"\nOn {name}:", table("ms a step", by_model, "seconds", 1e3, 3, PEERS), sep="\n\n")
        if options.device >= 0:
            print("", table("peak MiB", by_model, "peak_bytes", 2**-20, 0, PEERS), sep="\n")
            start = {"compiled": [("torch", mode) for mode in UNCOMPILED]}
            print("", table("seconds to start", by_model, "start_seconds", 1, 1, start), sep="\n")
        if "bounds" in bounded:
            print("", *[f"| {' | '.join(row)} |" for row in bounds_table(by_model, bounded["bounds"])], sep="\n")
    results = [bounded, *[result for results in by_model.values() for result in results.values()]]
    return int(any("error" in result or not result.get("agrees", True) for result in results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` leaves no worker behind.
    sys.exit(main())
