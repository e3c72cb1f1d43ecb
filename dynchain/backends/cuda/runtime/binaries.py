"""From source to machine code, by NVRTC, and kept on disk. Unlike CuPy's, this can be done ahead, on other cores."""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import threading

from dynchain.backends.cuda.runtime import builder
from dynchain.backends.cuda.runtime.cupy_calls import cache_folder, compute_capabilities, runtime

OPTIONS = "--std=c++17", "-ftz=true", "--device-as-default-execution-space"
HOPPER_ALONE = "-arch=sm_90a"
_LATER_OPTIONS = {"--minimal": (12, 4), "--no-cache": (12, 9)}
"""Each with the NVRTC that brought it. They spare the parsing of unused built-ins, and a second cache with its lock."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_FEW_CORES = 3
"""A process for each build takes a third more time in all, which these would not make up for."""
_builders = concurrent.futures.ThreadPoolExecutor(CORES, "dynchain build")


@functools.cache
def target(device_id: int) -> str:
    """For a card that is newer than NVRTC, the driver finishes the job."""
    capability, newest = compute_capabilities()[device_id], max(runtime.xp.cuda.nvrtc.getSupportedArchs())
    return f"-arch=sm_{capability}" if capability <= newest else f"-arch=compute_{newest}"


class Binary:
    """Making one touches no GPU, so it upsets neither a timing nor a capture."""

    def __init__(self, source: str, target: str) -> None:
        self._source, self._target = source, target
        self._code, self._lock = b"", threading.Lock()
        self._job: concurrent.futures.Future[bytes] | None = None

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # With no thread to be had, it is made when it is needed.
            self._job = _builders.submit(self.code, CORES > _FEW_CORES)  # Whoever needs it meets any failure again.

    def is_under_way(self) -> bool:
        return self._job is not None and not self._job.done()

    def code(self, apart: bool = False) -> bytes:
        with self._lock:
            self._code = self._code or _kept_on_disk(self._source, self._target, apart)
            return self._code


def _kept_on_disk(source: str, target: str, apart: bool) -> bytes:
    version = runtime.xp.cuda.nvrtc.getVersion()
    options = (*OPTIONS, target, *[option for option, since in _LATER_OPTIONS.items() if version >= since])
    path = cache_folder() / f"{hashlib.sha256(f'{version}{options}{source}'.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    to_ptx = "compute" in target
    code = (apart and not to_ptx and _compiled_apart(source, options)) or _compiled(source, options, to_ptx)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(path)
    return code


def _compiled_apart(source: str, options: tuple[str, ...]) -> bytes:
    """In a process of its own. Empty if that fails, and a build in this one then tells why.

    No pipe is used, since an iterator's worker that is forked meanwhile would hold it open, and the build would never
    end. `close_fds` would bring one in too.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or "").lower():
        return b""  # The executable is an application, which must not be started again.
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as made:
        command = [sys.executable, "-IS", builder.__file__, str(load_nvidia_dynamic_lib("nvrtc").abs_path), *options]
        given.write(source.encode())
        given.seek(0)
        subprocess.run(command, stdin=given, stdout=made, stderr=subprocess.DEVNULL, close_fds=False, check=False)
        made.seek(0)
        size, code = int.from_bytes(made.read(8)), made.read()
        return code if size == len(code) else b""  # Where SIGCHLD is ignored, every exit status is 0.
    return b""


def _compiled(source: str, options: tuple[str, ...], to_ptx: bool) -> bytes:
    nvrtc = runtime.xp.cuda.nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getPTX(program) if to_ptx else nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC refused a kernel: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
