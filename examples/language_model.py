"""Predict the next word with an LSTM, trained by truncated backpropagation through time."""

import argparse
import math

from corpus import load_words

import dynchain
import dynchain.functions as F
import dynchain.links as L


class LanguageModel(dynchain.Chain):
    def __init__(self, n_words, size, dropout=0.5):
        super().__init__()
        self.dropout = dropout
        with self.init_scope():
            self.embed = L.EmbedID(n_words, size)
            self.lstm = L.NStepLSTM(2, size, size, dropout)
            self.scores = L.Linear(size, n_words)

    def forward(self, words, h=None, c=None):
        """From ids (batch, length) to the next words' scores (batch, length, n_words), and the last states."""
        h, c, ys = self.lstm(h, c, F.separate(F.dropout(self.embed(words), self.dropout)))
        return self.scores(F.dropout(F.stack(ys), self.dropout), n_batch_axes=2), h, c


def run_epoch(model, text, batch_size, length, optimizer=None):
    """The perplexity on `text`, which is cut into `batch_size` rows that are read side by side."""
    rows = text[: len(text) // batch_size * batch_size].reshape(batch_size, -1)
    h = c = None
    total = 0
    for start in range(0, rows.shape[1] - 1, length):
        window = rows[:, start : start + length + 1]
        scores, h, c = model(window[:, :-1], h, c)
        targets = window[:, 1:].ravel()
        loss = F.softmax_cross_entropy(scores.reshape(len(targets), -1), targets)
        if optimizer is not None:
            model.cleargrads()
            loss.backward()
            optimizer.update()
        h, c = h.array, c.array  # The states carry on, and their history does not.
        total += loss.array * len(targets)
    return math.exp(total.item() / rows[:, 1:].size)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--text", help="a text file (default: Python's language reference)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=20)
    parser.add_argument("--length", type=int, default=35)
    parser.add_argument("--size", type=int, default=200)
    args = parser.parse_args(argv)
    dynchain.seed(0)
    device = dynchain.get_device(args.device)
    device.use()

    text, vocabulary = load_words(args.text)
    train, test = device.send((text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]))
    print(f"{len(train)} training words, {len(vocabulary)} distinct")
    model = LanguageModel(len(vocabulary), args.size).to_device(device)
    optimizer = dynchain.optimizers.Adam(3e-3).setup(model)
    optimizer.add_hook(dynchain.optimizer_hooks.GradientClipping(1))

    for epoch in range(1, args.epochs + 1):
        seen = run_epoch(model, train, args.batch_size, args.length, optimizer)
        with dynchain.using_config("train", False), dynchain.no_backprop_mode():
            unseen = run_epoch(model, test, args.batch_size, args.length)
        print(f"epoch {epoch}: perplexity {seen:.1f} in training, {unseen:.1f} held out", flush=True)
    return unseen


if __name__ == "__main__":
    main()
