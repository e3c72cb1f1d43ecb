"""How CPU time and memory grow with the size of a problem: `python -m benchmarks.growth [case ...]`.

Each case runs at a usual size and at ten times that. Arrays are tiny, so that bookkeeping is what is measured.
"""

import argparse
import gc
import io
import time
import tracemalloc

import numpy

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import serializers

CASES = {}


def case(size):
    def register(function):
        CASES[function.__name__] = function, size
        return function

    return register


def ones(*shape):
    return dynchain.Variable(numpy.ones(shape, "f"))


def tanh_chain(x, n):
    for _ in range(n):
        x = F.tanh(x) + 1
    return x


@case(5000)
def deep_graph(n):
    tanh_chain(ones(1), n).backward()


@case(1000)
def second_order(n):
    x = ones(1)
    dynchain.grad([tanh_chain(x, n)], [x], enable_double_backprop=True)[0].backward()


@case(1000)
def forward_mode(n):
    dynchain.jvp(lambda x: tanh_chain(x, n), (ones(1),), (ones(1),))


@case(2000)
def one_variable_used_often(n):
    x = ones(1)
    F.sum(F.concat([x * 2 for _ in range(n)], 0)).backward()


@case(2000)
def many_outputs(n):
    F.sum(F.stack([F.tanh(row) for row in F.separate(ones(n, 16))])).backward()


@case(2000)
def loop_over_rows(n):
    x = ones(n, 16)
    sum(F.sum(x[i]) for i in range(n)).backward()


@case(1000)
def gradients_of_many_inputs(n):
    xs = [ones(1) for _ in range(n)]
    dynchain.grad([F.tanh(x) for x in xs], xs)


@case(200)
def forgotten_blocks(n):
    h, link = ones(1, 4), L.Linear(4, 4)
    for _ in range(n):
        h = F.forget(lambda h: F.tanh(link(h)), h)
    F.sum(h).backward()


@case(200)
def unrolled_lstm(n):
    link = L.LSTM(8, 8)
    loss = sum(F.sum(link(ones(2, 8))) for _ in range(n))
    loss.backward()
    loss.unchain_backward()


@case(500)
def n_step_lstm_length(n):
    F.sum(L.NStepBiLSTM(2, 8, 8, 0.5)(None, None, [ones(n, 8), ones(n // 2, 8)])[2][0]).backward()


@case(500)
def n_step_gru_batch(n):
    F.sum(F.concat(L.NStepGRU(1, 8, 8, 0)(None, [ones(1 + i % 7, 8) for i in range(n)])[1], 0)).backward()


@case(200)
def crf_length(n):
    link, xs = L.CRF1d(5), [ones(2, 5) for _ in range(n)]
    link(xs, [numpy.zeros(2, "i")] * n).backward()
    link.argmax(xs)


@case(200)
def ctc_length(n):
    F.connectionist_temporal_classification([ones(2, 5) for _ in range(n)], numpy.ones((2, 10), "i"), 0).backward()


def layers(n):
    model = dynchain.Sequential()
    for _ in range(n):
        model.append(L.Linear(2, 2))
    return model


@case(200)
def building_and_copying_layers(n):
    model, chain = layers(n), dynchain.Chain()
    for i, link in enumerate(model.copy("copy")):
        chain.add_link(f"layer{i}", link.copy())
    chain.copyparams(chain.copy())


@case(200)
def training_layers(n):
    model = layers(n)
    optimizer = dynchain.optimizers.Adam().setup(model)
    optimizer.add_hook(dynchain.optimizer_hooks.GradientClipping(1))
    for _ in range(3):
        optimizer.update(lambda: F.sum(model(ones(1, 2))))


@case(200)
def saving_and_loading_layers(n):
    model = layers(n)
    serializers.save_npz(stream := io.BytesIO(), model)
    serializers.load_npz(stream, model)


@case(500)
def one_large_parameter(n):
    model = L.Linear(1000, n)
    optimizer = dynchain.optimizers.Adam().setup(model)
    optimizer.update(lambda: F.sum(model(ones(1, 1000))))
    serializers.save_npz(stream := io.BytesIO(), optimizer, compression=False)
    serializers.load_npz(stream, optimizer)


def seconds(function, n, repeats):
    def once():
        gc.collect()
        start = time.process_time()
        function(n)
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def peak_bytes(function, n):
    gc.collect()
    tracemalloc.start()
    try:
        function(n)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=3, help="the least time of so many runs counts")
    options = parser.parse_args(arguments)
    print("| case | n | seconds | at 10 n | peak MiB | at 10 n |\n|---|--:|--:|--:|--:|--:|")
    for name in options.cases or CASES:
        function, size = CASES[name]
        n = int(size * options.scale)
        function(n)
        short, long = (seconds(function, each, options.repeats) for each in (n, 10 * n))
        small, large = (peak_bytes(function, each) for each in (n, 10 * n))
        cells = name.replace("_", " "), f"{n:,}", f"{short:.3f}", f"x {long / short:.1f}", f"{small / 2**20:.1f}"
        print(f"| {' | '.join(cells)} | x {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
