import io
import os
import pathlib
import subprocess
import sys
import types
import unittest
import warnings

import numpy as np
import pytest

import dynchain
from dynchain import testing

ROOT = pathlib.Path(__file__).parents[2]

USERS_TESTS = """
import numpy, pytest
import dynchain
from dynchain import testing
from dynchain.testing import attr

@attr.gpu
def test_gpu(): pass

@pytest.mark.cudnn
def test_plain_marker(): pass

@pytest.mark.multi_gpu(2)
def test_several(): pass

@attr.multi_gpu(2)
@testing.parameterize({"a": 1}, {"a": 2})
class TestSkipped:
    def test(self): pass

@attr.slow
@testing.fix_random()
@testing.parameterize(*testing.product({"a": [1, 2], "f": [lambda x: x]}))
@testing.parameterize({"b": 0.5}, {"b": "x.y"})
@testing.inject_backend_tests(None, [{"use_cudnn": "always"}, {"use_cuda": True}, {"use_ideep": "always"}])
class TestPlain:
    def setup_method(self, method):
        self.drawn = numpy.random.rand()

    def test(self, backend_config, tmp_path):
        assert self.f(self.a) in (1, 2) and self.b and self.drawn == numpy.random.RandomState(100).rand()
        with backend_config:
            assert dynchain.config.use_cudnn == "always"
"""


def test_in_a_project_without_a_conftest(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "dynchain.testing._plugin", "--strict-markers", "-rs"]
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "4 passed, 13 skipped" in output, output
    assert "CuPy" in output


def test_without_pytest():
    script = """
import sys, unittest
sys.modules["pytest"] = None
from dynchain import testing

@testing.parameterize({"a": 1}, {"a": 2})
class Test(unittest.TestCase):
    @testing.condition.retry(2)
    def test_cpu(self): pass
    @testing.attr.cudnn
    def test_gpu(self): 1 / 0
    @testing.attr.gpu
    def test_other(self): 1 / 0

unittest.main()
"""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True).stderr
    assert "Ran 6 tests" in output
    assert "OK (skipped=4)" in output


def test_products():
    assert testing.product({"b": [1, 2], "a": [3]}) == [{"a": 3, "b": 1}, {"a": 3, "b": 2}]
    assert testing.product_dict([{"a": 1}, {"a": 2}], [{"b": 3}]) == [{"a": 1, "b": 3}, {"a": 2, "b": 3}]
    assert testing.from_pytest_parameterize("a, b", [(1, 2)]) == [{"a": 1, "b": 2}]
    with pytest.raises(TypeError, match="missing"):
        testing.parameterize([{"a": 1}])


@pytest.mark.parametrize(
    ("decorator", "outcomes", "passes"),
    [
        (testing.condition.retry(3), [0, 0, 1], True),
        (testing.condition.retry(3), [1], True),
        (testing.condition.retry(2), [0, 0], False),
        (testing.condition.repeat(3), [1, 1, 1], True),
        (testing.condition.repeat(3), [1, 0], False),
        (testing.condition.repeat_with_success_at_least(4, 2), [0, 1, 0, 1], True),
        (testing.condition.repeat_with_success_at_least(4, 3), [0, 1, 0], False),
    ],
)
def test_conditions_set_up_each_run(decorator, outcomes, passes):
    waiting = list(outcomes)

    class Case(unittest.TestCase):
        def setUp(self):
            self.outcome = waiting.pop(0)

        @decorator
        def test(self):
            assert self.outcome

    assert unittest.TextTestRunner(io.StringIO()).run(Case("test")).wasSuccessful() == passes
    assert waiting == []


def test_fix_random_repeats_and_restores():
    draw = testing.fix_random()(lambda: np.random.rand())
    np.random.seed(1)
    assert draw() == draw()
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_assert_allclose():
    x = np.array([1, np.nan, 3], np.float32)
    testing.assert_allclose(dynchain.Variable(x), x + 1e-5)
    with pytest.raises(AssertionError, match=r"Worst at \(2,\)"):
        testing.assert_allclose(x, [1, np.nan, 3.01])
    with pytest.raises(AssertionError):
        testing.assert_allclose(x, [1, 2, 3])
    with pytest.raises(AssertionError):
        testing.assert_allclose(np.ones((2, 1)), np.ones(2))


def test_assert_warns():
    with testing.assert_warns(UserWarning):
        warnings.warn("this", stacklevel=1)
    with pytest.raises(AssertionError, match="FutureWarning"), testing.assert_warns(FutureWarning):
        warnings.warn("another", stacklevel=1)


@pytest.mark.parametrize(("requirement", "met"), [("numpy>=2", True), ("numpy<1", False), ("no-such-thing", False)])
def test_with_requires(requirement, met):
    assert hasattr(testing.with_requires(requirement)(lambda: None), "__unittest_skip__") != met
    assert hasattr(testing.without_requires(requirement)(lambda: None), "__unittest_skip__") == met


def test_save_and_load_removes_its_file():
    seen = types.SimpleNamespace()
    testing.save_and_load(
        "text",
        seen,
        "file",
        lambda path, src: pathlib.Path(path).write_text(src),
        lambda path, dst: vars(dst).update(path=path, text=pathlib.Path(path).read_text()),
    )
    assert (seen.text, os.path.exists(seen.path)) == ("text", False)
