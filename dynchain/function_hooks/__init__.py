"""Hooks that watch every function call: `with TimerHook() as hook: ...`."""

from dynchain.function_hooks._print import PrintHook
from dynchain.function_hooks._profile import CUDAProfileHook, CupyMemoryProfileHook, TimerHook

__all__ = ["CUDAProfileHook", "CupyMemoryProfileHook", "PrintHook", "TimerHook"]
