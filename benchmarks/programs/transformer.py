"""A small transformer with a subclass of Adam's rule, an annealed float, and batches padded to many lengths."""

import math

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from stopwatch import Stopwatch


class WarmUpRule(chainer.optimizers.adam.AdamRule):
    @property
    def alpha_t(self):
        return super().alpha_t * min(self.t / 100, math.sqrt(100 / self.t))


class WarmUpAdam(chainer.optimizers.Adam):
    def create_update_rule(self):
        return WarmUpRule(self.hyperparam)


class Layer(chainer.Chain):
    def __init__(self, units, heads):
        super().__init__()
        self.heads = heads
        with self.init_scope():
            self.qkv = L.Linear(units, 3 * units)
            self.out = L.Linear(units, units)
            self.up = L.Linear(units, 4 * units)
            self.down = L.Linear(4 * units, units)
            self.norm1 = L.LayerNormalization(units)
            self.norm2 = L.LayerNormalization(units)

    def __call__(self, x, bias):
        batch, _, _, length = bias.shape
        q, k, v = F.separate(self.qkv(self.norm1(x)).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4))
        scores = F.matmul(q, k, transb=True) / math.sqrt(q.shape[-1])
        weights = F.softmax(scores + F.broadcast_to(bias, scores.shape), axis=3)
        x = x + F.dropout(self.out(F.matmul(weights, v).transpose(0, 2, 1, 3).reshape(x.shape)), 0.1)
        return x + F.dropout(self.down(F.relu(self.up(self.norm2(x)))), 0.1)


class Tagger(chainer.Chain):
    def __init__(self, n_vocab, longest, layers, units):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(n_vocab, units)
            self.positions = chainer.Parameter(chainer.initializers.Normal(0.1), (longest, units))
            self.layers = chainer.ChainList(*[Layer(units, 4) for _ in range(layers)])
            self.out = L.Linear(units, n_vocab)

    def __call__(self, words, tags, bias, smoothing):
        h = self.embed(words)
        h = (h + F.broadcast_to(self.positions[: words.shape[1]], h.shape)).reshape(words.size, -1)
        for layer in self.layers:
            h = layer(h, bias)
        y = self.out(h)
        return (1 - smoothing) * F.softmax_cross_entropy(y, tags.ravel()) - smoothing * F.mean(F.log_softmax(y))


def make_batch(batchsize, length, n_vocab):
    words = np.random.randint(n_vocab, size=(batchsize, length)).astype(np.int32)
    is_padding = np.arange(length) >= np.random.randint(length // 2, length + 1, (batchsize, 1))
    return words, np.where(is_padding, -1, words), (is_padding * np.float32(-1e9))[:, None, None]


def set_up():
    watch = Stopwatch(400, batchsize=8, layers=2, units=64, lengths=100, vocabulary=1000, round=100)
    args = watch.args
    model = Tagger(args.vocabulary, 8 + args.lengths, args.layers, args.units)
    if args.gpu >= 0:
        model.to_gpu(args.gpu)
    optimizer = WarmUpAdam().setup(model)
    batches = [make_batch(args.batchsize, 8 + i, args.vocabulary) for i in range(args.lengths)]
    return watch, model, optimizer, batches


def main():
    watch, model, optimizer, batches = set_up()
    for i in range(watch.iterations):
        if i % len(batches) == 0:
            np.random.shuffle(batches)
        loss = model(*map(model.xp.asarray, batches[i % len(batches)]), 0.2 * math.exp(-i / 1000))
        model.cleargrads()
        loss.backward()
        optimizer.update()
        watch(loss)


if __name__ == "__main__":
    main()
