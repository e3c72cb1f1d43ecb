"""The choice among timed candidates, with a clock that the test sets."""

import math
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from dynchain.backends.cuda.runtime import tuning


def choose(times, wrong=(), rounds=2):
    """The winner, those that were checked, and how often each was timed over how many launches."""
    checked, timings = set(), []

    def elapsed(launch, repeats):
        timings.append((launch(), repeats))
        return times[launch()]

    def is_right(candidate):
        checked.add(candidate)
        if isinstance(wrong, Exception):
            raise wrong
        return candidate not in wrong

    without_a_card = {"known": lambda *_: None, "is_capturing": lambda: False, "_name": mock.DEFAULT}
    with mock.patch.multiple(tuning, _elapsed=elapsed, _remember=mock.DEFAULT, **without_a_card):
        winner = tuning.fastest((), len(times), lambda i: lambda: i, KeyError, rounds, is_right)
    return winner, checked, timings


@given(st.lists(st.tuples(st.floats(0.001, 3), st.booleans()), max_size=8), st.sampled_from([0, 2]))
def test_the_winner_is_right_and_as_fast_as_any_that_is(candidates, rounds):
    times, wrong = [x for x, _ in candidates], {i for i, (_, is_wrong) in enumerate(candidates) if is_wrong}
    winner, checked, _ = choose(times, wrong, rounds)
    best = min([x for i, x in enumerate(times) if i not in wrong], default=math.inf)
    assert (winner is None) == (best == math.inf)
    assert winner is None or (winner in checked - wrong and 0.98 * times[winner] <= best)


def test_only_those_that_would_win_are_checked():
    assert choose([1.0, 0.1, 0.9, 1.2], wrong={1})[:2] == (2, {1, 2})


def test_nobody_wins_if_there_is_no_memory_for_the_check():
    assert choose([1.0, 5.0], wrong=MemoryError())[:2] == (None, {0})


def test_the_first_wins_a_tie():
    assert choose([1.0, 0.99])[0] == 0


def test_short_launches_are_repeated_and_hopeless_ones_are_timed_once():
    assert choose([2.0, 2.1, 9.0])[2] == [(i, 1) for i in (0, 1, 2, 1, 0, 0, 1)]
    assert choose([0.0, 0.1], rounds=0)[2] == [(0, 1), (0, 8), (1, 1), (1, 4)]
