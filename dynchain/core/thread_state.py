"""What each thread has switched on around the operations that it runs."""

import threading
from typing import Any

from dynchain.backends.ops.routes import recorder
from dynchain.configuration import config


class _State(threading.local):
    def __init__(self) -> None:
        self.function_hooks: dict[str, Any] = {}
        self.link_hooks: dict[str, Any] = {}
        self.tangent_levels: tuple[Any, ...] = ()
        """One entry for each `jvp` in progress, outermost first."""
        self.tape: Any = None
        """The compiler's record of the step that is running, if it is making one."""
        self.before_sum: Any = None
        """What a compiled step whose Python is running wants called, with the communicator, before a NCCL sum."""
        self.loss_scale: float | None = None
        """That of the backward in progress, which a node may continue with a backward of its own."""
        self.interceptor: Any = None
        """The innermost `vmap` or `elementwise` in progress, which may apply a node in its own way."""
        self.rounded_by_reading: dict[int, Any] = {}
        """Weakly, by the id of their gradient's array, the Variables that hold it in place of a float32 sum."""


state = _State()


def is_observed() -> bool:
    """Whether anything wants to see each operation. If not, operations take their short path."""
    own = state.__dict__  # One look for the thread, and not one for each attribute.
    return bool(own["function_hooks"] or own["tangent_levels"] or own["interceptor"] or recorder.logs or config.debug)


def arrays_suffice() -> bool:
    """Whether a backward rule may work on bare arrays, because nothing will look at or differentiate its steps."""
    return not (config.enable_backprop or is_observed())
