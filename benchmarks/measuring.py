"""Warming up, timing and profiling a `Training` of either framework."""

import collections
import cProfile
import io
import math
import pstats
import statistics
import time

WARM_UP_STEPS = 8
PROFILED_STEPS = 3
PROFILE_ROWS = 25


def warm_up(training):
    """The losses and the peak memory of the first steps, by when every mode has compiled, captured and replayed."""
    losses = []

    def run(steps):
        for _ in range(steps):
            losses.append(training.step().item())
            training.release_cached_memory()

    run(1)  # Tuning tries out workspaces that no later step needs.
    peak = (training.peak_bytes if training.on_gpu else lambda work: work())(lambda: run(WARM_UP_STEPS - 1))
    if not all(map(math.isfinite, losses)):
        raise FloatingPointError(f"the losses are {losses}")
    return {"loss": losses[-1], "losses": losses, "peak_bytes": peak}


def seconds_per_step(step, wait, duration, give_way=lambda: None):
    """The median of about ten rounds, in each of which the host may run ahead of the device, as it does in training."""

    def one_round(steps):
        give_way()
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - start) / steps

    one_round(2)
    estimate = one_round(3)
    steps = max(3, round(duration / 10 / estimate))
    return statistics.median(one_round(steps) for _ in range(min(max(round(duration / steps / estimate), 5), 15)))


def growth(training, steps):
    """How much more memory the arrays take after that many more steps."""
    before = training.peak_bytes(lambda: None)
    for _ in range(steps):
        training.step()
    return training.peak_bytes(lambda: None) - before


def kernel_profile(training):
    """PyTorch's profiler sees every kernel of the process, whoever launches it."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            training.step()
        training.wait()
    micros, counts = collections.Counter(), collections.Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            micros[event.name] += event.time_range.elapsed_us() / PROFILED_STEPS
            counts[event.name] += 1 / PROFILED_STEPS
    rows = [f"{total:10.1f} us {counts[name]:6.0f} x  {name[:110]}" for name, total in micros.most_common(PROFILE_ROWS)]
    return "\n".join([f"{micros.total():10.1f} us {counts.total():6.0f} x  all kernels of a step", *rows])


def host_profile(training):
    text = io.StringIO()
    with cProfile.Profile() as profile:
        for _ in range(PROFILED_STEPS):
            training.step()
    pstats.Stats(profile, stream=text).strip_dirs().sort_stats("tottime").print_stats(PROFILE_ROWS)
    return f"{PROFILED_STEPS} steps on the host: " + "\n".join(filter(None, text.getvalue().strip().splitlines()))
