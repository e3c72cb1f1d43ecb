"""Each pass against an interpreter, and the kernels that come out against NumPy, on random programs."""

import dataclasses
import random
from unittest import mock

import hypothesis
import numpy
import pytest
from hypothesis import strategies as st

from dynchain.backends.cpu.selection import flatten_along
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Call, Launcher
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import Storage
from dynchain.compiler import pipeline
from dynchain.compiler.analysis.order import dependencies
from dynchain.compiler.analysis.recipes import recipes
from dynchain.compiler.executable import Executable
from dynchain.compiler.inputs import span
from dynchain.compiler.passes import epilogues, linearity, memory, remake, stages
from dynchain.compiler.passes.streams import plan_lanes
from dynchain.compiler.passes.version import version
from tests.compiler.drawn import Drawn, DrawnEpilogue
from tests.compiler.interpreter import Machine
from tests.host import runner
from tests.places import KERNEL_PLACES
from tests.rounds import for_seeds


def double(x):
    x *= 2


def expected_of(seed, steps, kind=Drawn, **options):
    drawn = kind(seed, numpy.array, double, **options)
    return drawn.run(steps) + drawn.inputs


def assert_same(actual, expected, tolerance, what):
    for a, b in zip(actual, expected, strict=True):
        a, b = a.astype(float), b.astype(float)
        numpy.testing.assert_allclose(a, b, tolerance, tolerance * max(numpy.abs(b).max(), 1), err_msg=what)


class Recorded:
    """A drawn program, whose opaque steps are calls and foreign work in turn."""

    def __init__(self, seed, steps, kind=Drawn):
        self.count, executable = seed, Executable(keeps_bits=False)
        drawn = kind(seed, numpy.array, self.opaque)
        with executable.recording():
            recorder = scope.recorder
            outputs = [recorder.view(x) for x in drawn.run(steps) + drawn.inputs]
            drawn.arrays.clear()
        self.program, _ = recorder.finish(outputs, lambda x: span(x if x.base is None else x.base))
        self.fixed = {
            view.buffer: runner._array_at(view.buffer.address, (view.buffer.size,), numpy.dtype("u1"), None).copy()
            for view in [
                *self.program.outputs,
                *[x for each in self.program.instructions for x in each.reads + each.writes],
            ]
            if view.buffer.storage is Storage.FIXED
        }
        self.program = self.program.with_instructions(map(for_the_interpreter, self.program.instructions))

    def opaque(self, x):
        self.count += 1
        if self.count % 3:
            scope.recorder.call("double", lambda views: Launcher(double), (), (x,))
            return
        view, address = scope.recorder.view(x), runtime.pointer(x)

        def work(machine):
            for buffer in self.fixed:
                if 0 <= address - buffer.address < buffer.size:
                    double(machine.array(view._replace(buffer=buffer, offset=address - buffer.address)))

        with mock.patch.object(runner._Capture, "take", lambda capture: (work, [address] if self.count % 2 else None)):
            scope.recorder.note_captured_work()

    def results(self, program, order=None, arena=None):
        machine = Machine(self.fixed, arena)
        for at in order or range(len(program.instructions)):
            machine.run(program.instructions[at])
        return list(map(machine.load, program.outputs))


def for_the_interpreter(each):
    """It runs no kernel. The indices are all good."""

    def flatten(indices, flat, flags):
        lines = each.lines
        flat.flat = flatten_along(indices.reshape(lines[0], 1, lines[2]), lines, 1, "pick")

    if isinstance(each, Call) and each.lines:
        return dataclasses.replace(each, prepare=lambda views: Launcher(flatten))
    return None if isinstance(each, Call) and each.only_checks is not None else each


def any_order(earlier, rng):
    done, waiting = [], set(range(len(earlier)))
    while waiting:
        done.append(rng.choice(sorted(at for at in waiting if waiting.isdisjoint(earlier[at]))[-3:]))
        waiting.remove(done[-1])
    return done


@hypothesis.settings(max_examples=3 * hypothesis.settings().max_examples)
@hypothesis.given(st.integers(0, 2**31), st.integers(3, 30))
def test_every_pass_keeps_the_results(seed, steps):
    check_every_pass(seed, steps)


@hypothesis.settings(max_examples=3 * hypothesis.settings().max_examples)
@hypothesis.given(st.integers(0, 2**31), st.integers(2, 12))
def test_every_pass_keeps_the_results_of_epilogues(seed, steps):
    with mock.patch.object(epilogues, "LEAST_CELLS", 0):
        check_every_pass(seed, steps, DrawnEpilogue, _most)


@hypothesis.given(st.integers(0, 2**31), st.integers(2, 12))
def test_every_pass_keeps_the_results_of_small_products(seed, steps):
    check_every_pass(seed, steps, DrawnEpilogue, _most)


@hypothesis.settings(max_examples=3 * hypothesis.settings().max_examples)
@hypothesis.given(st.integers(0, 2**31), st.integers(3, 30))
def test_every_pass_keeps_the_results_where_all_sums_count_as_long(seed, steps):
    with (
        mock.patch.multiple(linearity, _FEWEST_TERMS=1, _fits_a_block=lambda *layouts: False),
        mock.patch.multiple(stages, _FEWEST_TERMS=1, LAUNCH=0),
    ):
        check_every_pass(seed, steps)


def _most(choices, program):
    return [n % 4 < 3 for n in range(len(choices))]


def check_every_pass(seed, steps, kind=Drawn, judge=None):
    expected, rng = expected_of(seed, steps, kind), random.Random(seed)
    with runner.kernels_on_host():
        recorded = Recorded(seed, steps, kind)
        programs = {"recording": (program := recorded.program)}
        for number, each in enumerate(pipeline.passes(judge=judge)):
            programs[f"{each.__name__}, pass {number}"] = program = pipeline.run(program, (each,))
    for name, each in programs.items():
        assert_same(recorded.results(each), expected, 1e-9, f"after {name}:\n{each}")
    assert_same(recorded.results(program, any_order(dependencies(program.instructions), rng)), expected, 1e-9, "order")

    with mock.patch.object(memory, "_SLACK", 0):  # Memory is then handed over at once.
        arena = memory.plan_memory(program, [None] * len(program.instructions))
    places = plan_lanes(program, arena.waits)
    earlier = [{*after, *[i for i in range(at) if places[i].lane == lane]} for at, (lane, after) in enumerate(places)]
    assert_same(recorded.results(program, any_order(earlier, rng), arena), expected, 1e-9, "in the arena, on lanes")


@hypothesis.settings(max_examples=2 * hypothesis.settings().max_examples)
@hypothesis.given(st.integers(0, 2**31), st.integers(10, 40), st.booleans())
def test_any_cuts_keep_the_results(seed, steps, fuses):
    expected, rng = expected_of(seed, steps), random.Random(seed)
    with runner.kernels_on_host():
        recorded = Recorded(seed, steps)
        program = pipeline.run(recorded.program, pipeline.passes() if fuses else (version, *pipeline.UNFUSED))
    planner = remake._Planner(program, lambda each: 0)
    planner.recipes = recipes(program)
    for buffer in planner.recipes:
        planner._cuts[buffer] = sorted(rng.choices(range(len(program.instructions)), k=rng.choice([0, 1, 9])))
    remade = pipeline.run(program, (lambda program: planner.schedule().program(),))
    arena = memory.plan_memory(remade, [None] * len(remade.instructions))
    assert_same(recorded.results(remade, None, arena), expected, 1e-9, str(remade))


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-9), ({"sizes": (3, 8, 24, 40), "dtypes": ("f", "d")}, 2e-4)],
    ids=["small", "mixed"],
)
def test_kernels_against_numpy(at, options, tolerance):
    def opaque(x):
        double(x) if at.on_gpu else runner.run_or_defer(double, x)

    def check(seed):
        with at.active():
            drawn, executable = (
                Drawn(seed, lambda x: at.send(x.copy()), opaque, **options),
                Executable(keeps_bits=False),
            )
            with executable.recording():
                executable.keep(drawn.run(14))
                drawn.arrays.clear()
            results = executable.build()
            executable.launch()
            actual = [at.fetch(x) for x in results + drawn.inputs]
        assert_same(actual, expected_of(seed, 14, **options), tolerance, str(executable.emitted.program))

    for_seeds(40 if at.on_gpu else 4, check)
