"""Which run a snapshot belongs to, and how far that run had come."""

import secrets
import time
from typing import Any

from dynchain.core.saved_state import is_loading, serialize_json
from dynchain.serializers._loading import RUN_KEY

Stretches = dict[str, int]
"""For each start or resume of a run, its name and the iteration that it reached. Later names sort higher."""

UNNAMED = ""
"""The stretch of a snapshot that has no record: Chainer's, or one of format 1."""


def stretches_in(record: Any) -> Stretches:
    stretches = record.get("stretches") if isinstance(record, dict) else None
    if not (isinstance(stretches, dict) and stretches and all(type(end) is int for end in stretches.values())):
        raise ValueError(f"{RUN_KEY} is not the record of a run: {record!r:.100}")
    return stretches


def leads_to(earlier: Stretches, later: Stretches) -> bool:
    """Whether the run that is at `later` passed through `earlier`."""
    last = max(earlier)
    return last in later and earlier[last] <= later[last]


class Lineage:
    def __init__(self, so_far: Stretches | None = None) -> None:
        self._stretches = dict(so_far or {})
        self._current: str | None = None
        self.started_ns, self.is_resumed = time.time_ns(), False
        self.written: set[str] = set()
        """The paths of this process's snapshots and reports, of which not all hold a record."""

    def at(self, iteration: int) -> Stretches:
        """The run up to `iteration`. Moving on from a snapshot begins a stretch, as others may do the same."""
        last = max(self._stretches, default=None)
        if last is not None and self._stretches[last] == iteration:
            return dict(self._stretches)
        if self._current is None:
            # The clock of this machine may be behind that of the last one.
            moment = max(time.time_ns(), int((last or "0").partition("-")[0]) + 1)
            self._current = f"{moment:020}-{secrets.token_hex(4)}"
        self._stretches[self._current] = iteration
        return dict(self._stretches)

    def serialize(self, serializer: Any, iteration: int) -> None:
        loading = is_loading(serializer)
        record = serialize_json(
            serializer, RUN_KEY, {"stretches": {UNNAMED: iteration} if loading else self.at(iteration)}
        )
        if loading:
            self._stretches, self._current, self.is_resumed = stretches_in(record), None, True
