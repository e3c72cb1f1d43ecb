"""Learn word vectors by skip-gram with negative sampling."""

import argparse

import numpy
from corpus import load_words

import dynchain
import dynchain.links as L


class SkipGram(dynchain.Chain):
    def __init__(self, counts, size):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(len(counts), size, initialW=dynchain.initializers.Uniform(1 / size))
            self.sampled_loss = L.NegativeSampling(size, counts, sample_size=5)

    def forward(self, words, neighbours):
        return self.sampled_loss(self.embed(words), neighbours) / len(words)


def shuffled_pairs(text, counts, window):
    """Rows of a word and one near it. Frequent words say little, so most of their occurrences are left out."""
    kept = text[numpy.random.rand(len(text)) < numpy.sqrt(1e-3 * len(text) / counts[text])]
    pairs = numpy.concatenate([numpy.stack([kept[:-gap], kept[gap:]], 1) for gap in range(1, window + 1)])
    return numpy.concatenate([pairs, pairs[:, ::-1]])[numpy.random.permutation(2 * len(pairs))]


def nearest(vectors, vocabulary, word, count=5):
    directions = vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)
    ranking = numpy.argsort(-directions @ directions[vocabulary.index(word)])
    return [vocabulary[i] for i in ranking[1 : count + 1]]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=["integer", "exception", "tuple", "left"], help="words to look up")
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--text", help="a text file (default: Python's language reference)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--window", type=int, default=3)
    parser.add_argument("--size", type=int, default=64)
    args = parser.parse_args(argv)
    dynchain.seed(0)
    device = dynchain.get_device(args.device)
    device.use()

    text, vocabulary = load_words(args.text)
    counts = numpy.bincount(text)
    model = SkipGram(counts, args.size).to_device(device)
    optimizer = dynchain.optimizers.Adam(1e-2).setup(model)

    for epoch in range(1, args.epochs + 1):
        pairs, total = device.send(shuffled_pairs(text, counts, args.window)), 0
        for start in range(0, len(pairs), args.batch_size):
            batch = pairs[start : start + args.batch_size]
            loss = model(batch[:, 0], batch[:, 1])
            model.cleargrads()
            loss.backward()
            optimizer.update()
            total += loss.array * len(batch)
        print(f"epoch {epoch}: loss {total.item() / len(pairs):.3f}", flush=True)

    vectors = dynchain.cuda.to_cpu(model.embed.W.array)
    found = {word: nearest(vectors, vocabulary, word) for word in args.words if word in vocabulary}
    for word in args.words:
        print(f"{word}: {', '.join(found.get(word, ['(not in the vocabulary)']))}")
    return found


if __name__ == "__main__":
    main()
