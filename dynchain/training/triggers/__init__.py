"""Callables that tell a Trainer when to run an extension, or to stop."""

from dynchain.training.triggers._schedules import IntervalTrigger, ManualScheduleTrigger, OnceTrigger, TimeTrigger
from dynchain.training.triggers._values import BestValueTrigger, EarlyStoppingTrigger, MaxValueTrigger, MinValueTrigger

__all__ = [
    "BestValueTrigger",
    "EarlyStoppingTrigger",
    "IntervalTrigger",
    "ManualScheduleTrigger",
    "MaxValueTrigger",
    "MinValueTrigger",
    "OnceTrigger",
    "TimeTrigger",
]
