"""The steps that a Trainer repeats."""

from dynchain.training.updaters._multiprocess import MultiprocessParallelUpdater
from dynchain.training.updaters._parallel import ParallelUpdater
from dynchain.training.updaters._standard import StandardUpdater

__all__ = ["MultiprocessParallelUpdater", "ParallelUpdater", "StandardUpdater"]
