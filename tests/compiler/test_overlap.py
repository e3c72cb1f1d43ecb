"""An update that runs beside backward gives what one after it does."""

import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers
from dynchain.compiler.passes import overlap, streams
from tests.compiler.running import replays


@pytest.mark.parametrize("way", ["plain", "tied", "clipped", "read afterwards"])
def test_stages_of_an_update_run_beside_backward(place, recordings, monkeypatch, way):
    monkeypatch.setattr(overlap, "_STAGE_BYTES", 5000)
    monkeypatch.setattr(streams, "_FILLS_THE_CARD", 0)
    monkeypatch.setattr("dynchain.compiler.trials.faster_together", lambda choices, program: [False] * len(choices))

    def program(run):
        model, optimizer = run.trained(dynchain.ChainList(*[L.Linear(8, 8) for _ in range(10)]), optimizers.Adam)
        if way == "clipped":
            optimizer.add_hook(optimizer_hooks.GradientClipping(0.01))

        def step(x):
            x = dynchain.Variable(x)
            for layer in [*model, *model[:1] * (way == "tied")]:
                x = F.relu(layer(x)) + x / 2
            model.cleargrads()
            F.mean(x * x).backward()
            before = model[5].W * 1 if way == "read afterwards" else x
            optimizer.update()
            return before.array

        step = run.compile(step)
        yield from (step(x) for _, x in run.batches(5))
        yield from model.params()

    assert replays(place, program) >= 3
    emitted = recordings[-1].executable.emitted
    beside = [at for at, (lane, _) in enumerate(emitted._places) if lane == streams.LANES]
    assert all(at < overlap.last_product(emitted.program) for at in beside)
    assert len(beside) == 0 if way == "clipped" else len(beside) > 1
