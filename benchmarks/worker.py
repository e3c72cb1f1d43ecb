"""One process of a benchmark run. It reports in lines of JSON, and waits for a line of input before it times."""

import dataclasses
import importlib
import json
import os
import sys
import time
import traceback

from benchmarks import measuring, workloads


def profiles(training, mode):
    parts = [training.train.explain()] if mode == "compiled" else []
    if training.on_gpu:
        parts.append(measuring.kernel_profile(training))
    if mode == "eager":
        parts.append(measuring.host_profile(training))
    return "\n".join(parts)


def await_turn(report):
    report(done=False)
    if not sys.stdin.readline():
        sys.exit()


def work(report, model, framework, mode, device, small, seconds, profile, steps, **changes):
    workload = dataclasses.replace((workloads.SMALL if small else workloads.FULL)[model], **changes)
    if mode == "check":
        report(done=True, **importlib.import_module("benchmarks.agreement").compare(workload, device))
        return
    training = importlib.import_module(f"benchmarks.{framework}_training").Training(workload, mode, device)
    with training.settings():
        try:
            result = measuring.warm_up(training) | {"warm_at": time.monotonic()}
        except MemoryError as error:
            if not hasattr(error, "least"):
                raise
            report(done=True, least=error.least)
            return
        if mode == "compiled" and workload.is_large:
            result |= training.memory() | {"explanation": training.train.explain()}
        profile = profile and (framework == "dynchain" or workload.is_large)
        if profile and training.on_gpu:
            importlib.import_module("torch.profiler")  # Now, while nobody waits for this process.
        await_turn(report)
        result["seconds"] = measuring.seconds_per_step(
            training.step, training.wait, seconds, lambda: await_turn(report)
        )
        if steps and training.on_gpu:
            result["growth_bytes"] = measuring.growth(training, steps)
        try:
            result["profile"] = profiles(training, mode) if profile else None
        except Exception:  # The timing stands where the driver allows no profiling.
            result["profile"] = traceback.format_exc()
        report(done=True, **result)


def serve(work):
    # Whatever the libraries print goes to the log, so that the reports have standard output to themselves.
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    work(lambda **message: print(json.dumps(message), file=reports, flush=True), **json.loads(sys.argv[1]))


if __name__ == "__main__":
    serve(work)
