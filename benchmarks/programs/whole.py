"""`whole.py PROGRAM [options]`: that program's training, rewritten as one whole compiled step.

Batches are drawn and sent to the GPU as in the program itself, so that only the step differs.
"""

import math
import sys
from unittest import mock

import chainer
import chainer.functions as F
import dcgan
import language_model
import numpy as np
import resnet
import transformer

import dynchain

steps = []


def whole(step):
    steps.append(dynchain.compile(step, strict=True))
    return steps[-1]


class GanUpdater(dcgan.Updater):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.step = whole(self.train)
        with chainer.using_config("train", False):  # The program draws its lazy weights before its first noise.
            self.dis(self.dis.xp.zeros((1, 3, 32, 32), np.float32))

    def train(self, images, noise):
        y_real, y_fake = self.dis(chainer.Variable(images) / 255.0), self.dis(self.gen(noise))
        self.get_optimizer("dis").update(self.loss_dis, y_fake, y_real)
        self.get_optimizer("gen").update(self.loss_gen, y_fake)

    def update_core(self):
        batch = self.get_iterator("main").next()
        self.step(self.converter(batch, self.device), self.gen.xp.asarray(self.gen.make_hidden(len(batch))))


class TruncatingUpdater(language_model.Updater):
    def __init__(self, *args):
        super().__init__(*args)
        self.step = whole(self.train)

    def train(self, batches):
        optimizer = self.get_optimizer("main")
        loss = sum(optimizer.target(x, t) for x, t in batches)
        optimizer.target.cleargrads()
        loss.backward()
        loss.unchain_backward()
        optimizer.update()

    def update_core(self):
        iterator = self.get_iterator("main")
        self.step([self.converter(next(iterator), self.device) for _ in range(self.bprop_len)])


def training_step(optimizer, loss_of):
    def step(*arguments):
        loss = loss_of(*arguments)
        optimizer.target.cleargrads()
        loss.backward()
        optimizer.update()
        return loss

    return whole(step)


def train_resnet():
    watch, model, optimizer, images, labels = resnet.set_up()
    step, total = training_step(optimizer, lambda x, t: F.softmax_cross_entropy(model(x), t)), 0.0
    for _ in range(watch.iterations):
        chosen = np.random.randint(len(images), size=watch.args.batchsize)
        loss = step(model.xp.asarray(images[chosen]), model.xp.asarray(labels[chosen]))
        total += float(loss.data)
        watch(loss)


def train_transformer():
    watch, model, optimizer, batches = transformer.set_up()
    step = training_step(optimizer, model)
    for i in range(watch.iterations):
        if i % len(batches) == 0:
            np.random.shuffle(batches)
        watch(step(*map(model.xp.asarray, batches[i % len(batches)]), 0.2 * math.exp(-i / 1000)))


TRAININGS = {
    "dcgan": mock.patch.object(dcgan, "Updater", GanUpdater)(dcgan.main),
    "language_model": mock.patch.object(language_model, "Updater", TruncatingUpdater)(language_model.main),
    "resnet": train_resnet,
    "transformer": train_transformer,
}

if __name__ == "__main__":
    TRAININGS[sys.argv.pop(1)]()
    (step,) = steps
    print(f"one whole step: replayed {step.calls['replayed']} of {step.calls.total()} calls", file=sys.stderr)
