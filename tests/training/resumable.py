"""A training script that resumes itself: `python -m tests.training.resumable OUT STEPS WORKERS DEVICE [COMPILE]`."""

import random
import sys

import numpy

import dynchain
from dynchain import functions as F
from dynchain import links as L
from dynchain.training import extensions


def augment(example):
    return example[0] + numpy.float32(numpy.random.randn() + random.random()), example[1]


def make_iterator(data, workers, **arguments):
    if workers:
        return dynchain.iterators.MultiprocessIterator(data, 4, n_processes=workers, n_prefetch=2, **arguments)
    return dynchain.iterators.SerialIterator(data, 4, **arguments)


def main(out, steps, workers, device, compiled=False):
    dynchain.seed(3)
    random.seed(3)
    dynchain.global_config.cudnn_deterministic = True
    data = dynchain.datasets.TupleDataset(numpy.random.randn(10, 5).astype("f"), numpy.arange(10, dtype="i") % 3)
    data = dynchain.datasets.TransformDataset(data, augment)
    model = L.Classifier(dynchain.Sequential(L.Linear(64), F.relu, F.dropout, L.Linear(3)))
    updater = dynchain.training.StandardUpdater(
        make_iterator(data, workers), dynchain.optimizers.Adam().setup(model), device=device, compile=bool(compiled)
    )
    trainer = dynchain.training.Trainer(updater, (steps, "iteration"), out)
    validation = make_iterator(data, workers, repeat=False, shuffle=False)
    trainer.extend(extensions.Evaluator(validation, model, device=device))
    trainer.extend(extensions.CosineShift("alpha", 10, target=1e-4, warmup_iter=2))
    trainer.extend(extensions.LogReport(trigger=(2, "iteration")))
    trainer.extend(extensions.snapshot(n_retains=1, autoload=True), trigger=(1, "iteration"))
    trainer.extend(lambda _: print(updater.iteration, flush=True), trigger=lambda _: True, priority=-200)
    trainer.run()
    return trainer


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
