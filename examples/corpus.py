"""The text that the language model and word2vec examples learn from."""

import collections
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy


def load_words(path=None, min_count=3):
    """A text file's word ids, and the word of each id. The default text is the language reference in Python's help."""
    if path is None:
        # The topics overlap. Each paragraph is kept once, so that held-out text is new.
        text = "\n".join(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))
    else:
        text = Path(path).read_text(encoding="utf-8")
    words = re.findall(r"\w+|[.,;:?!]", text.lower())
    vocabulary = ["<rare>"] + [word for word, count in collections.Counter(words).most_common() if count >= min_count]
    ids = {word: i for i, word in enumerate(vocabulary)}
    return numpy.array([ids.get(word, 0) for word in words], numpy.int32), vocabulary
