"""The training loop: a Trainer, its updater, its extensions and their triggers."""

from dynchain.training import extensions, triggers, updaters
from dynchain.training._extension import PRIORITY_EDITOR, PRIORITY_READER, PRIORITY_WRITER, Extension, make_extension
from dynchain.training._trainer import Trainer
from dynchain.training.triggers._schedules import IntervalTrigger, get_trigger
from dynchain.training.updaters._parallel import ParallelUpdater
from dynchain.training.updaters._standard import StandardUpdater, Updater

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_WRITER",
    "Extension",
    "IntervalTrigger",
    "ParallelUpdater",
    "StandardUpdater",
    "Trainer",
    "Updater",
    "extensions",
    "get_trigger",
    "make_extension",
    "triggers",
    "updaters",
]
