"""Hooks that time links, or normalise their weights for each call."""

from dynchain.link_hooks._timer import TimerHook
from dynchain.link_hooks._weights import SpectralNormalization, WeightStandardization

__all__ = ["SpectralNormalization", "TimerHook", "WeightStandardization"]
