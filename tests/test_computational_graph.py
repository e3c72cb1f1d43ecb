import numpy as np
import pytest

import dynchain
from dynchain.computational_graph import build_computational_graph


class Add(dynchain.FunctionNode):
    label = "a<b"

    def forward(self, inputs):
        return (inputs[0] + inputs[1],)


def graph(**options):
    x = dynchain.Variable(np.ones((1, 2), "f"), name='the "x"')
    (h,) = Add().apply((x, x))
    (y,) = Add().apply((h, x))
    return x, h, y, build_computational_graph([y, y.node], **options)


def test_nodes_and_edges():
    x, h, y, built = graph()
    assert len(built.nodes) == 5
    pairs = [(x.node, h.creator), (h.creator, h.node), (h.node, y.creator), (x.node, y.creator), (y.creator, y.node)]
    assert sorted((id(a), id(b)) for a, b in built.edges) == sorted((id(a), id(b)) for a, b in pairs)
    dot = built.dump()
    assert dot.startswith("digraph graphname{rankdir=TB;")
    assert f'{id(x.node)} [label="the \\"x\\": (1, 2), float32",shape="octagon",fillcolor="#E0E0E0"' in dot
    assert f'{id(y.creator)} [label="a\\<b",shape="record"' in dot
    assert all(f"{id(a)} -> {id(b)};" in dot for a, b in pairs)


def test_options():
    _, h, y, built = graph(remove_variable=True, function_style=None, rankdir="LR")
    first, second = id(h.creator), id(y.creator)
    nodes = "".join(f'{node} [label="a<b",shape="box"];' for node in (second, first))
    assert built.dump() == f"digraph graphname{{rankdir=LR;{nodes}{first} -> {second};}}"
    assert "the" not in graph(show_name=False)[-1].dump()


def test_a_deep_graph():
    y = dynchain.Variable(np.zeros(1))
    for _ in range(2000):
        (y,) = Add().apply((y, y))
    assert len(build_computational_graph(y).nodes) == 4001


def test_bad_arguments():
    with pytest.raises(ValueError, match="rankdir"):
        graph(rankdir="up")
    with pytest.raises(TypeError, match="outputs"):
        build_computational_graph([1])
    with pytest.raises(NotImplementedError, match="svg"):
        graph()[-1].dump("svg")
