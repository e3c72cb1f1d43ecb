"""Counts of what has happened in the process, by which backward and the optimizers tell old from new."""

import threading


class _Clock:
    def __init__(self) -> None:
        self.now = 0
        """How many updates, copies and loads of values have begun. A function notes this when it joins a graph."""
        self.first_gradients = 0
        """How many Parameters have had a gradient from backward."""
        self._lock = threading.Lock()

    def tick(self) -> int:
        with self._lock:
            self.now += 1
            return self.now


clock = _Clock()
BY_COPYING = -1
"""Stands for an optimizer's id, where values were copied or loaded into a parameter."""
