"""Programs with recurrent links and structured losses that run on Chainer and on dynchain alike."""

import numpy

import dynchain
from tests.records import kit

F, L = dynchain.functions, dynchain.links
Uniform = dynchain.initializers.Uniform
LENGTHS = (2, 4, 1, 4)
STACKS = [f"NStep{bi}{kind}" for bi in ("", "Bi") for kind in ("RNNTanh", "RNNReLU", "GRU", "LSTM")]


def stack(lengths=LENGTHS, states=True):
    def call(link, new):
        shape = len(link), len(lengths), link.out_size
        return link(*[new(*shape) if states else None for _ in range(link.n_cells)], [new(n, 3) for n in lengths])

    return call


def stateful(batches=(3, 3, 3)):
    def call(link, new):
        ys = [link(new(batch, 3)) for batch in batches]
        states = [getattr(link, name) for name in "ch" if hasattr(link, name)]
        link.reset_state()
        return ys, states, link(new(2, 3))

    return call


def from_state(count):
    def call(link, new):
        link.set_state(*[new(2, 4) for _ in range(count)])
        return link(new(2, 3))

    return call


def calls(*patterns):
    """Each letter is an argument: a state, an input, or None."""
    sizes = {"s": 4, "x": 3}
    return lambda link, new: [link(*[new(2, sizes[a]) if a in sizes else None for a in each]) for each in patterns]


def crf(lengths, transpose):
    def call(link, new):
        xs, ys = [new(n, 3) for n in lengths], [new(n, labels=3) for n in lengths]
        return link(xs, ys, transpose=transpose), link.argmax(xs, transpose)[transpose:]

    return call


def classify(link, new):
    return link(new(6, 3), new(6, labels=5))


def with_samples(link, new):
    link.sample_data = new(6, 2, labels=5)
    return classify(link, new)


# A link's name, its arguments, and what is done with it.
CASES = {
    **{name: (name, (2, 3, 4, 0.0), stack()) for name in STACKS},
    "zero states": ("NStepBiLSTM", (2, 3, 4, 0.0), stack(states=False)),
    "equal lengths": ("NStepGRU", (1, 3, 4, 0.0), stack((2, 2, 2))),
    "one sequence": ("NStepLSTM", (1, 3, 4, 0.0), stack((3,))),
    "LSTM": ("LSTM", (3, 4), stateful((3, 3, 2, 1))),
    "lazy LSTM": ("LSTM", (4,), stateful()),
    "LSTM initializers": ("LSTM", (3, 4, Uniform(0.1), Uniform(0.2), Uniform(0.3), Uniform(0.4)), from_state(2)),
    "StatelessLSTM": ("StatelessLSTM", (3, 4), calls("ssx", "--x", "s-x", "-sx")),
    "GRU": ("GRU", (3, 4), stateful()),
    "StatefulGRU": ("StatefulGRU", (3, 4, Uniform(0.1), Uniform(0.2), Uniform(0.3)), from_state(1)),
    "StatelessGRU": ("StatelessGRU", (3, 4), calls("sx")),
    "StatefulMGU": ("StatefulMGU", (3, 4), stateful()),
    "StatelessMGU": ("StatelessMGU", (3, 4), calls("sx")),
    "StatefulPeepholeLSTM": ("StatefulPeepholeLSTM", (3, 4), stateful()),
    "StatefulZoneoutLSTM": ("StatefulZoneoutLSTM", (3, 4, 0.0, 0.0), stateful()),
    "ChildSumTreeLSTM": ("ChildSumTreeLSTM", (3, 4), calls("x", "ssx", "ssssssx", "s--sx", "ssss-", "--x")),
    "NaryTreeLSTM": ("NaryTreeLSTM", (3, 4), calls("ssssx", "----x", "s--s-")),
    "three children": ("NaryTreeLSTM", (3, 4, 3), calls("ssssssx")),
    "CRF1d": ("CRF1d", (3,), crf((3, 3, 2), False)),
    "transposed CRF1d": ("CRF1d", (3, Uniform(1)), crf(LENGTHS, True)),
    "BlackOut": ("BlackOut", (3, [1, 2, 3, 5, 8], 2), with_samples),
    "BinaryHierarchicalSoftmax": ("BinaryHierarchicalSoftmax", (3, ((0, 1), ((2, 4), 3))), classify),
}
# These draw from NumPy's generator as they run, so only the CPU repeats Chainer's numbers.
RANDOM_CASES = {
    "dropout": ("NStepLSTM", (3, 3, 4, 0.4), stack()),
    "zoneout": ("StatefulZoneoutLSTM", (3, 4, 0.3, 0.6), stateful()),
    "sampling": ("BlackOut", (3, [1, 2, 3, 5, 8], 2), classify),
}


def run(case, device):
    """Digests of the first parameters, the outputs and all gradients."""
    name, arguments, call = {**CASES, **RANDOM_CASES}[case]
    numpy.random.seed(0)
    link = getattr(L, name)(*arguments)
    rng, inputs = kit.generator(case), []

    def fetch(array):
        return kit.digest(dynchain.cuda.to_cpu(dynchain.as_array(array)))

    def new(*shape, labels=None):
        if labels:
            return device.send(rng.randint(0, labels, shape).astype("int32"))
        inputs.append(dynchain.Variable(device.send(rng.uniform(-1, 1, shape).astype("float32"))))
        return inputs[-1]

    # Biases that start at zero would hide whether they are used.
    for _, param in sorted(link.namedparams(False)):
        param.array = numpy.nan_to_num(param.array) + rng.uniform(-0.3, 0.3, param.shape).astype("float32")
    link.to_device(device)
    link.cleargrads()
    ys = kit.flatten(call(link, new))
    floats = [y for y in ys if y.dtype.kind == "f"]
    weights = [device.send(w.astype("float32")) for w in kit.directions(floats, "gy")]
    sum(F.sum(y * w) for y, w in zip(floats, weights)).backward()
    params = sorted(link.namedparams())
    leaves = [param for _, param in params] + inputs
    return {
        "names": [path for path, _ in params],
        "parameters": [fetch(param) for _, param in params],
        "outputs": [fetch(y) for y in ys],
        "gradients": [fetch(numpy.zeros(x.shape, x.dtype) if x.grad is None else x.grad) for x in leaves],
    }
