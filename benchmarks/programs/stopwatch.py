"""The options that the programs share, and the line that each ends with."""

import argparse
import json
import statistics
import time

import chainer
import numpy as np


class Stopwatch:
    """Call it after each of `iterations` steps. The time is the median of a few rounds, after `warm_up` steps."""

    def __init__(self, warm_up, **sizes):
        parser = argparse.ArgumentParser()
        for name, default in {"gpu": 0, "warm-up": warm_up, "round": 20, "rounds": 11, **sizes}.items():
            parser.add_argument(f"--{name}", type=int, default=default)
        parser.add_argument("--waits", action="store_true", help="before each round, print a line and wait for one")
        self.args = parser.parse_args()
        self.iterations = self.args.warm_up + self.args.rounds * self.args.round
        self._count, self._times, self._start = 0, [], time.perf_counter()
        np.random.seed(0)
        if self.args.gpu >= 0:
            chainer.cuda.get_device_from_id(self.args.gpu).use()
            chainer.cuda.cupy.random.seed(0)

    def __call__(self, loss):
        self._count += 1
        if self._count == min(8, self.args.warm_up):  # Before rounding can have set two runs apart.
            self._loss = float(chainer.as_array(loss))
        if self._count >= self.args.warm_up and not (self._count - self.args.warm_up) % self.args.round:
            chainer.cuda.get_device_from_id(self.args.gpu).synchronize()
            self._times.append(time.perf_counter() - self._start)
            if self.args.waits and self._count < self.iterations:
                input("ready\n")
            self._start = time.perf_counter()
        if self._count == self.iterations:
            warm_up, *rounds = self._times
            seconds = statistics.median(rounds) / self.args.round
            print(json.dumps({"seconds": seconds, "warm_up": warm_up, "loss": self._loss}))
