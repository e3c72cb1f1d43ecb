"""A small ResNet in a hand-written loop that reads the loss at each step."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from stopwatch import Stopwatch


class Block(chainer.Chain):
    def __init__(self, n_in, n_out, stride):
        super().__init__()
        with self.init_scope():
            self.conv1 = L.Convolution2D(n_in, n_out, 3, stride, 1, nobias=True)
            self.bn1 = L.BatchNormalization(n_out)
            self.conv2 = L.Convolution2D(n_out, n_out, 3, 1, 1, nobias=True)
            self.bn2 = L.BatchNormalization(n_out)
            self.shortcut = L.Convolution2D(n_in, n_out, 1, stride, nobias=True) if stride > 1 else None

    def __call__(self, x):
        h = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(h + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(chainer.Chain):
    def __init__(self, depth, width):
        super().__init__()
        widths = [width * 2 ** (i // depth) for i in range(3 * depth)]
        with self.init_scope():
            self.conv = L.Convolution2D(3, width, 3, 1, 1, nobias=True)
            self.bn = L.BatchNormalization(width)
            self.blocks = chainer.ChainList(*[Block(a, b, b // a) for a, b in zip([width, *widths], widths)])
            self.fc = L.Linear(None, 10)

    def __call__(self, x):
        h = F.relu(self.bn(self.conv(x)))
        for block in self.blocks:
            h = block(h)
        return self.fc(F.average_pooling_2d(h, h.shape[2:]))


def set_up():
    watch = Stopwatch(10, batchsize=16, depth=3, width=16, side=16)
    args = watch.args
    model = ResNet(args.depth, args.width)
    if args.gpu >= 0:
        model.to_gpu(args.gpu)
    optimizer = chainer.optimizers.MomentumSGD(0.01).setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(1e-4))
    images = np.random.randn(1024, 3, args.side, args.side).astype(np.float32)
    labels = np.random.randint(10, size=1024).astype(np.int32)
    return watch, model, optimizer, images, labels


def main():
    watch, model, optimizer, images, labels = set_up()
    total = 0.0
    for _ in range(watch.iterations):
        chosen = np.random.randint(len(images), size=watch.args.batchsize)
        loss = F.softmax_cross_entropy(model(model.xp.asarray(images[chosen])), model.xp.asarray(labels[chosen]))
        model.cleargrads()
        loss.backward()
        optimizer.update()
        total += float(loss.data)
        watch(loss)


if __name__ == "__main__":
    main()
