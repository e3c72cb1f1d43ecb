"""The cases of `benchmarks.cpu`. As a program, `FRAMEWORK CASE`, it times a round for each line of input.

dynchain and Chainer run the very same code, passed in as `chainer`. Each case returns its step, which returns the loss.
"""

import importlib
import json
import os
import statistics
import sys
import time

import numpy

CHAIN_LENGTH = 50
UNITS, SEQUENCES, LENGTH = 128, 16, 30


def normal(*shape):
    return numpy.random.default_rng(0).standard_normal(shape, numpy.float32)


def labels(count):
    return numpy.arange(count, dtype=numpy.int32) % 10


def with_adam(chainer, model, loss_of):
    optimizer = chainer.optimizers.Adam().setup(model)

    def step():
        model.cleargrads()
        loss = loss_of()
        loss.backward()
        optimizer.update()
        return loss

    return step


def with_torch_adam(torch, model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss

    return step


def _chain(x, tanh, total):
    for _ in range(CHAIN_LENGTH):
        x = tanh(x * 0.9 + x)
    loss = total(x)
    loss.backward()
    return loss


def tiny(chainer):
    x = normal(4, 4)
    return lambda: _chain(chainer.Variable(x), chainer.functions.tanh, chainer.functions.sum)


def torch_tiny(torch):
    x = torch.from_numpy(normal(4, 4))
    return lambda: _chain(x.detach().requires_grad_(), torch.tanh, torch.sum)


def mlp(chainer):
    F, L = chainer.functions, chainer.links
    model = chainer.Sequential(L.Linear(784, 1000), F.relu, L.Linear(1000, 1000), F.relu, L.Linear(1000, 10))
    x, t = normal(100, 784), labels(100)
    return with_adam(chainer, model, lambda: F.softmax_cross_entropy(model(x), t))


def torch_mlp(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 1000), nn.ReLU(), nn.Linear(1000, 10))
    x, t = torch.from_numpy(normal(100, 784)), torch.from_numpy(labels(100)).long()
    return with_torch_adam(torch, model, lambda: nn.functional.cross_entropy(model(x), t))


def conv(chainer):
    F, L = chainer.functions, chainer.links

    def stage(inputs, outputs):
        convolution = L.Convolution2D(inputs, outputs, 3, pad=1, nobias=True)
        return convolution, L.BatchNormalization(outputs), F.relu, lambda x: F.max_pooling_2d(x, 2)

    model = chainer.Sequential(*stage(1, 16), *stage(16, 32), L.Linear(32 * 7 * 7, 10))
    x, t = normal(32, 1, 28, 28), labels(32)
    return with_adam(chainer, model, lambda: F.softmax_cross_entropy(model(x), t))


def torch_conv(torch):
    nn = torch.nn

    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    x, t = torch.from_numpy(normal(32, 1, 28, 28)), torch.from_numpy(labels(32)).long()
    return with_torch_adam(torch, model, lambda: nn.functional.cross_entropy(model(x), t))


def lstm(chainer):
    F = chainer.functions
    model, xs = chainer.links.NStepLSTM(2, UNITS, UNITS, 0.0), list(normal(SEQUENCES, LENGTH, UNITS))
    return with_adam(chainer, model, lambda: F.mean(F.concat(model(None, None, xs)[2], 0) ** 2))


def torch_lstm(torch):
    model, x = torch.nn.LSTM(UNITS, UNITS, 2), torch.from_numpy(normal(LENGTH, SEQUENCES, UNITS))
    return with_torch_adam(torch, model, lambda: model(x)[0].square().mean())


CASES = {"tiny": (tiny, torch_tiny), "mlp": (mlp, torch_mlp), "conv": (conv, torch_conv), "lstm": (lstm, torch_lstm)}


def seconds_per_step(step, duration):
    """The median. On one thread it counts CPU time, which leaves out the turns of other processes."""
    clock = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter
    times, end = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        start = clock()
        step()
        times.append(clock() - start)
    return statistics.median(times)


def serve(framework, case):
    if framework == "chainer" and not hasattr(numpy, "sctypes"):
        # Chainer reads this on import, and NumPy 2 has dropped it.
        numpy.sctypes = {
            kind: [numpy.dtype(f"{kind}{bits}").type for bits in (16, 32, 64)] for kind in ("int", "float")
        }
    module = importlib.import_module(framework)
    numpy.random.seed(0)
    step = CASES[case][framework == "torch"](module)
    losses = [step().item() for _ in range(2)]
    print(json.dumps({"numpy": numpy.__version__, "losses": losses}), flush=True)
    for seconds in sys.stdin:
        print(seconds_per_step(step, float(seconds)), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
