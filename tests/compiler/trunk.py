"""A small model with several outputs, and a loss, for the tests of parts."""

import dynchain
import dynchain.functions as F
import dynchain.links as L


class Trunk(dynchain.Chain):
    """Its outputs feed each other, and two of them share a hidden value."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first, self.left, self.right = (L.Linear(8, 8) for _ in range(3))

    def __call__(self, x):
        h = F.tanh(self.first(x))
        hidden = F.tanh(h)
        return h, F.tanh(self.left(hidden)), F.tanh(self.right(hidden))


def total(y):
    return F.sum(y * y)
