"""NVRTC, in a process of its own. Under the address sanitizer it would take twice as long."""

import atexit
import functools
import json
import os
import subprocess
import sys
import threading

_lock = threading.Lock()


def without_sanitizer():
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


@functools.cache
def _server(pid):
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", __file__]
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=without_sanitizer())
    atexit.register(lambda: os.getpid() == pid and (server.kill(), server.communicate()))
    return server


def errors(source, options):
    """The compiler's log if it refuses `source`, or None. In an option, {oldest} is the oldest card that it knows."""
    return _compiled(source, options, False)


def ptx(source, options):
    """Or the compiler's log, if it refuses `source`."""
    return _compiled(source, options, True)


def _compiled(*request):
    with _lock:
        server = _server(os.getpid())
        print(json.dumps(request), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())


def _serve():
    from cuda.bindings import nvrtc

    oldest = 70 if nvrtc.nvrtcVersion()[1] < 13 else 75
    for source, options, wants_ptx in map(json.loads, sys.stdin):
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        options = [option.format(oldest=oldest).encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        answer = log.decode() if status else None
        if wants_ptx and not status:
            nvrtc.nvrtcGetPTX(program, code := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
            answer = code.decode()
        nvrtc.nvrtcDestroyProgram(program)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
