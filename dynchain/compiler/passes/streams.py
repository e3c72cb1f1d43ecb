"""Puts small launches on further lanes of the graph, where they run beside the others and fill the card."""

from typing import NamedTuple

from dynchain.backends.ir.program import Batch, Call, Program
from dynchain.compiler.analysis.costs import LAUNCH, cost
from dynchain.compiler.analysis.order import dependencies
from dynchain.compiler.passes.overlap import last_product

LANES = 2
"""For computing; a third gained nothing. One more is for sums between ranks, and for a large update beside backward."""
_FILLS_THE_CARD = 24 * LAUNCH
_PATIENCE = 4
"""A launch that can wait takes another lane even if it starts so many times its own length later there."""
_CROSSING = float(LAUNCH)
"""What waiting for another lane costs."""


class Place(NamedTuple):
    lane: int
    after: tuple[int, ...]
    """The instructions on other lanes that it has to wait for."""


def _slack(needs: list[set[int]], durations: list[float]) -> list[float]:
    """For how long each could be put off at no cost, if there were lanes for all."""
    starts: list[float] = []
    for earlier in needs:
        starts.append(max([starts[i] + durations[i] for i in earlier], default=0))
    ends = [max(map(sum, zip(starts, durations)), default=0)] * len(needs)
    for at in reversed(range(len(needs))):
        for i in needs[at]:
            ends[i] = min(ends[i], ends[at] - durations[at])
    return [end - duration - start for start, duration, end in zip(starts, durations, ends)]


def plan_lanes(program: Program, waits: list[set[int]], lanes: int = LANES) -> list[Place]:
    """Plays the program through with estimated times, and gives each launch the lane on which it starts soonest."""
    places: list[Place] = []
    finished: list[float] = []
    free = [0.0] * (lanes + 1)
    # For each lane and instruction: the latest instruction on every lane that is known to be done by then.
    lane_knows = [[-1] * (lanes + 1) for _ in free]
    knows: list[list[int]] = []
    needs = [earlier | waits[at] for at, earlier in enumerate(dependencies(program.instructions))]
    durations = list(map(cost, program.instructions))
    slack, awaited, last = _slack(needs, durations), set[int]().union(*needs), last_product(program)
    for at, (each, earlier, duration) in enumerate(zip(program.instructions, needs, durations)):
        is_background = type(each) is Batch and duration > _FILLS_THE_CARD and at < last and at not in awaited
        if is_background or (isinstance(each, Call) and each.communicates):
            options = [lanes]
        else:
            options = [0] if duration > _FILLS_THE_CARD else list(range(lanes))
        starts = {
            lane: max([free[lane], *[finished[i] + _CROSSING * (places[i].lane != lane) for i in earlier]])
            for lane in options
        }
        prices = {lane: _CROSSING * (lane > 0 and not any(places[i].lane == lane for i in earlier)) for lane in options}
        prices[0] = min(_PATIENCE * (duration + _CROSSING), slack[at])  # It would stand in the way of what cannot wait.
        lane = min(options, key=lambda lane: starts[lane] + prices[lane])
        known, after = lane_knows[lane], []
        for i in sorted(earlier, reverse=True):
            if known[places[i].lane] < i:
                after.append(i)
                known = list(map(max, known, knows[i]))
        lane_knows[lane] = known = [*known[:lane], at, *known[lane + 1 :]]
        free[lane] = starts[lane] + duration
        places.append(Place(lane, tuple(after)))
        finished.append(free[lane])
        knows.append(known)
    return places
