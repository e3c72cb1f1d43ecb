"""A script that builds one kernel: its arguments are NVRTC's path and options, and its input is the source.

It writes the code's length, and then the code.
NVRTC parses one source at a time in each process, however many threads call it. This imports little, to start quickly.
"""

import ctypes
import sys


def main(path: str, *options: str) -> None:
    nvrtc, program, size = ctypes.CDLL(path), ctypes.c_void_p(), ctypes.c_size_t()
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"kernel.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(words), words) or nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)):
        sys.exit(1)
    code = ctypes.create_string_buffer(size.value)
    if nvrtc.nvrtcGetCUBIN(program, code):
        sys.exit(1)
    sys.stdout.buffer.write(size.value.to_bytes(8) + code.raw)


if __name__ == "__main__":
    main(*sys.argv[1:])
