"""Random generators that a sampler, a dataset or a link keeps for itself."""

import random
from typing import Any

import numpy

from dynchain.core.saved_state import is_loading, serialize_json
from dynchain.iterators._reachable import reachable

GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)


def generators_of(dataset: Any) -> list[Any]:
    shared = numpy.random.mtrand._rand, random.random.__self__  # type: ignore[attr-defined]
    found = reachable(dataset, GENERATORS)
    return [each for each in found if each not in shared and not isinstance(each, random.SystemRandom)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif not 0 <= state["state"].get("pos", 0) <= 624:  # NumPy would read beyond its keys.
        raise ValueError(f"a random state has the position {state['state']['pos']}")
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def serialize_generator(serializer: Any, key: str, generator: Any, earlier_state: Any = None) -> None:
    state = serialize_json(serializer, key, earlier_state or state_of(generator))
    if is_loading(serializer):
        _set_state(generator, state)


def serialize_links_generators(serializer: Any, model: Any) -> None:
    """Those that are attributes of a model's links."""
    for path, link in model.namedlinks():
        for name, value in vars(link).items():
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                serialize_generator(serializer, f"{path}/{name}_{type(value).__name__}".lstrip("/"), value)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.set_state(type(generator._bit_generator)(seed).state)
