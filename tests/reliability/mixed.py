"""A small model with a layer of most families, and everything that is hard to repeat bit for bit."""

import numpy

import dynchain
import dynchain.functions as F
import dynchain.links as L

WORDS, LENGTH, BATCH = 6, 8, 4


class Mixed(dynchain.Chain):
    """Word ids (batch, length) and labels give a loss. Without `noisy`, it draws no random numbers once it is built."""

    def __init__(self, noisy=True):
        super().__init__()
        self.ratio = 0.25 * noisy
        with self.init_scope():
            self.embed, self.convolution = L.EmbedID(WORDS, 16), L.Convolution2D(None, 8, 3, pad=1, nobias=True)
            self.norm, self.lstm = L.BatchNormalization(8), L.NStepLSTM(2, 64, 16, self.ratio)
            self.layer_norm, self.out = L.LayerNormalization(), L.Linear(None, WORDS)
            self.sampling = L.NegativeSampling(16, range(1, WORDS + 1), 3) if noisy else None

    def forward(self, words, t):
        h = F.relu(self.norm(self.convolution(self.embed(words)[:, None])))
        h = F.max_pooling_2d(h, 3, 2, 1, cover_all=False)
        h = F.stack(self.lstm(None, None, F.separate(h.transpose(0, 2, 1, 3).reshape(len(t), -1, 64)))[2])[:, None]
        h = F.dropout(self.layer_norm(F.mean(F.scaled_dot_product_attention(h, h, h), (1, 2))), self.ratio)
        loss = F.softmax_cross_entropy(self.out(h), t)
        if self.sampling is not None:
            loss += self.sampling(h, t) / len(t)
        dynchain.report({"loss": loss}, self)
        return loss


def examples(count, seed=0, length=LENGTH):
    words = numpy.random.RandomState(seed).randint(0, WORDS, (count, length)).astype("i")
    return words, words[:, 0].copy()


class Training:
    """`Mixed` with an optimizer. Calling it takes a step on the batch of that number."""

    def __init__(self, place, noisy=True, compiled=False):
        dynchain.seed(1)
        self.place, self.model = place, Mixed(noisy).to_device(place.device)
        self.optimizer = dynchain.optimizers.Adam(0.01, eps=1e-3).setup(self.model)
        self.step = dynchain.compile(self._step) if compiled else self._step

    def _step(self, words, t):
        loss = self.model(words, t)
        self.model.cleargrads()
        loss.backward()
        self.optimizer.update()
        return loss

    def __call__(self, number):
        return float(self.place.fetch(self.step(*self.place.send(examples(BATCH, number)))))

    def serialize(self, serializer):
        self.model.serialize(serializer["model"])
        self.optimizer.serialize(serializer["optimizer"])

    def bits(self):
        return {key: array.tobytes() for key, array in dynchain.serializers.serialize(self).items()}
