"""Runs workers side by side while they warm up, and suspends all the others while one of them is timed."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# Where either framework, or the compilers under them, keep what they have built.
CACHES = ("CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")


@dataclasses.dataclass(eq=False)
class Job:
    """`arguments` go to the function that `module` serves. A `cold` job starts with empty caches.

    If it succeeds, `sequels` is called with its result, and gives more jobs. Running jobs of one `contest` are timed in
    alternate rounds, so that the host's changes of speed meet them alike.
    """

    arguments: dict
    gib: float
    cold: bool
    module: str = "benchmarks.worker"
    sequels: Callable = lambda result: ()
    contest: str | None = None


class Worker:
    def __init__(self, job):
        self.job, self.folder = job, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self.folder.name, "log")
        caches = {name: os.path.join(self.folder.name, name) for name in CACHES if job.cold}
        self.started, self.pauses, self.is_ready = time.monotonic(), [], False
        with self.log.open("w") as log:
            # In a group of its own, which takes in the compilers that it starts.
            self.process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-m", job.module, json.dumps(job.arguments)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=Path(__file__).parents[1],
                env=os.environ | caches,
                process_group=0,
            )

    def fileno(self):
        return self.process.stdout.fileno()

    def age(self, moment):
        """The seconds for which it had been let run by `moment`."""
        return moment - self.started - sum(min(end, moment) - start for start, end in self.pauses if start < moment)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def receive(self):
        line = self.process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else {"done": True, "error": "the process failed"}

    def end(self):
        """Returns the end of what it printed."""
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
        with self.folder:
            return self.log.read_text(errors="replace")[-6000:]


def _take_turn(worker, limit):
    with contextlib.suppress(BrokenPipeError):
        worker.process.stdin.write(b"\n")
    if not select.select([worker], [], [], limit)[0]:
        return {"done": True, "error": f"timing took over {limit} s"}
    return worker.receive()


def _take_turns(workers, others, limit):
    """The results by worker. One that gives way waits for input, and so takes no time."""
    start, results = time.monotonic(), {}
    for other in others:
        other.send_signal(signal.SIGSTOP)
    try:
        while left := [worker for worker in workers if worker not in results]:
            results |= {worker: result for worker in left if (result := _take_turn(worker, limit))["done"]}
        return results
    finally:
        for other in others:
            other.send_signal(signal.SIGCONT)
            other.pauses.append((start, time.monotonic()))


def _next_results(running, limit):
    for worker in running:
        rivals = [each for each in running if each.job.contest == worker.job.contest is not None] or [worker]
        if all(each.is_ready for each in rivals):
            return _take_turns(rivals, [other for other in running if other not in rivals], limit)
    warming = [worker for worker in running if not worker.is_ready]
    for worker in select.select(warming, [], [], min(limit, 0.5))[0][:1]:
        worker.is_ready = not (result := worker.receive())["done"]
        return {} if worker.is_ready else {worker: result}
    return {each: {"error": f"not ready after {limit} s"} for each in warming if each.age(time.monotonic()) > limit}


def run(jobs, processes, gib, limit):
    """Yields each job with its result as soon as that is known. At most `processes` run, in at most `gib` of memory."""
    waiting, running = list(jobs), []
    try:
        while waiting or running:
            for job in list(waiting):
                if not running or (len(running) < processes and job.gib + sum(w.job.gib for w in running) <= gib):
                    waiting.remove(job)
                    running.append(Worker(job))
            for worker, result in _next_results(running, limit).items():
                running.remove(worker)
                result["log"] = worker.end()
                if "warm_at" in result:
                    result["start_seconds"] = worker.age(result["warm_at"])
                is_cramped = "outofmemory" in result["log"].lower().replace(" ", "") and worker.job.gib < gib
                if "error" in result and is_cramped:
                    worker.job.gib = gib  # Once more, with the card to itself.
                    waiting.append(worker.job)
                else:
                    waiting[:0] = () if "error" in result else worker.job.sequels(result)
                    yield worker.job, result
    finally:
        for worker in running:
            worker.end()
