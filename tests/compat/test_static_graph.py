import numpy
import pytest

import dynchain


@pytest.mark.parametrize("decorate", [dynchain.static_graph, dynchain.static_graph(verbosity_level=1)])
def test_the_result_is_never_stale(decorate):
    calls = []

    @dynchain.graph_optimizations.static_graph_utilities.static_code
    def note(factor):
        calls.append(factor)

    class Model(dynchain.Chain):
        @decorate
        def forward(self, x):
            note(self.factor)
            return x * self.factor

    model = Model()
    for model.factor in (2, 2, 2, 5):
        x = dynchain.Variable(numpy.ones(1, "float32"))
        y = model(x)
        y.backward()
        assert y.item() == x.grad.item() == model.factor
    assert calls == [2, 2, 2, 5]


def test_a_wrong_option_is_named():
    with pytest.raises(TypeError, match="verbose"):
        dynchain.static_graph(verbose=True)
    with pytest.raises(TypeError, match="by keyword"):
        dynchain.static_graph(True)
