import io
import math

import pytest

from dynchain.training.extensions import util


class Terminal(io.StringIO):
    def isatty(self):
        return True


class TwoLines(util.ProgressBar):
    def get_lines(self):
        return ["a\n", "b\n"]


@pytest.mark.parametrize(("kind", "text"), [(Terminal, "\033[Ja\nb\n\033[2A\033[J"), (io.StringIO, "a\nb\n")])
def test_a_bar_of_the_users_own(kind, text):
    out = kind()
    bar = TwoLines(out=out)
    assert bar.update_speed(1, 0.1) == (math.inf, math.inf)
    iterations, epochs = bar.update_speed(3, 0.3)
    assert iterations == pytest.approx(10 * epochs)
    bar.update()
    bar.close()
    assert out.getvalue() == text
