"""The alias changes the whole process, so each test has a process of its own."""

import json
import os
import pathlib
import subprocess
import sys
import textwrap

import numpy
import pytest

from dynchain.compat._removed_modules import select_boxes

ROOT = pathlib.Path(__file__).parents[2]
RUN_SCRIPT = "-c", "import sys, dynchain.compat; dynchain.compat.run_script(sys.argv[1], sys.argv[2:])"


@pytest.fixture
def run(tmp_path):
    """Runs a script where another `chainer` is installed, and returns what it printed."""
    (tmp_path / "site/chainer").mkdir(parents=True)
    (tmp_path / "site/chainer/__init__.py").write_text("other = True")
    (tmp_path / "site/chainer/link.py").write_text("other = True")

    def run(source, *launcher):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, tmp_path / "site"]))}
        command = [sys.executable, *launcher, str(tmp_path / "script.py"), "--flag"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def test_chainer_is_dynchain(run):
    source = """
        import pickle, subprocess, sys
        import dynchain.compat
        dynchain.compat.install()
        dynchain.compat.install()
        import chainer, chainerx
        import chainer.link, chainer.utils.type_check, chainer.utils.experimental, chainer.cuda
        from chainer.initializers.normal import HeNormal
        from chainer import __version__

        assert chainer is dynchain and chainer.link.Link is dynchain.Link and not chainerx.is_available()
        for name, module in list(sys.modules.items()):
            if name.startswith("chainer."):
                assert module is sys.modules[name.replace("chainer", "dynchain")]
        assert chainer.utils.type_check.__spec__.name == "dynchain.utils.type_check"
        assert callable(chainer.utils.experimental)
        assert pickle.loads(b"cchainer.initializers.normal\\nHeNormal\\n.") is HeNormal
        assert chainer.__version__ == getattr(chainer, "__version__") == __version__ == "7.8.1"
        assert dynchain.__version__ == dynchain._version.__version__
        assert "cupy" not in sys.modules
        try:
            import chainer.nothing
        except ModuleNotFoundError as error:
            print(error.name)
        subprocess.run([sys.executable, "-c", "import dynchain, chainer; assert chainer is dynchain"], check=True)
    """
    assert run(source) == "chainer.nothing"


def test_installing_after_the_real_chainer_warns_and_takes_over(run):
    source = """
        import warnings, chainer.link, dynchain.compat
        with warnings.catch_warnings(record=True) as caught:
            dynchain.compat.install()
        from chainer.link import Link
        print(caught[0].message)
    """
    assert "imported before" in run(source)


def test_run_script_with_workers_and_removed_names(run):
    source = """
        from chainer.link import Link
        import collections, multiprocessing, sys
        import numpy as np

        def work():
            return Link.__module__.split(".")[0], np.zeros(1, np.int).dtype.kind, isinstance([], collections.Iterable)

        if __name__ == "__main__":
            assert np.float is float and np.product([2, 3]) == 6 and sys.argv[1:] == ["--flag"]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(work(), pool.apply_async(work).get(60))
    """
    assert run(source, *RUN_SCRIPT) == "('dynchain', 'i', True) ('dynchain', 'i', True)"


def test_chainer_seed_reaches_cupy(run, monkeypatch):
    monkeypatch.setenv("CHAINER_SEED", "7")
    monkeypatch.delenv("CUPY_SEED", raising=False)
    assert run("import os, dynchain; print(os.environ['CUPY_SEED'])") == "7"


def test_cupy_gets_its_cudnn_modules_back(run):
    pytest.importorskip("cupy")
    source = """
        import cupy
        from cupy.cuda import cudnn
        print(cupy.cudnn.__name__, cudnn.__name__, cupy.cuda.cudnn is cudnn, hasattr(cupy, "nothing"))
    """
    assert run(source, *RUN_SCRIPT) == "dynchain.backends.cudnn dynchain.backends.cudnn.libcudnn True False"


@pytest.mark.parametrize("flags", [(), ("--compile",), ("--autocast",), ("--compile", "--autocast")])
def test_dynchain_run_switches_on_what_the_script_knows_nothing_of(run, flags):
    source = """
        import sys, chainer, numpy
        from unittest import mock

        x = numpy.random.RandomState(0).randn(32, 4).astype("f")
        model = chainer.links.Classifier(chainer.links.Linear(4, 2, initialW=0))
        data = chainer.iterators.SerialIterator(list(zip(x, (x[:, 0] > 0).astype("i"))), 32)
        with mock.patch("dynchain.compiler.compile", wraps=chainer.compile) as compile:
            updater = chainer.training.StandardUpdater(data, chainer.optimizers.SGD(1).setup(model))
        chainer.training.Trainer(updater, (20, "iteration"), out=sys.path[0]).run()
        assert float(model.loss.array) < 0.25 and sys.argv[1:] == ["--flag"]
        print(compile.called, model.y.dtype, model.predictor.W.dtype)
    """
    dtype = "bfloat16" if "--autocast" in flags else "float32"
    assert run(source, "-m", "dynchain", "run", *flags) == f"{'--compile' in flags} {dtype} float32"


def test_removed_modules_are_supplied(run):
    source = """
        import sys, numpy
        # Hide the installed ones, as on a Python without them.
        path, sys.path = sys.path, []
        sys.meta_path[:] = [finder for finder in sys.meta_path if "distutils" not in type(finder).__name__.lower()]
        import pkg_resources
        from distutils.spawn import find_executable
        from distutils.util import strtobool
        from distutils.version import LooseVersion, StrictVersion

        sys.path = path
        assert pkg_resources.get_distribution("numpy").version == numpy.__version__
        assert find_executable(sys.executable) == sys.executable and find_executable("python", sys.argv[0]) is None
        assert StrictVersion("1.9") < StrictVersion("1.10rc1") < "1.10" == LooseVersion("1.10.0") < "1.10.1"
        print(strtobool("Yes"), strtobool("off"), LooseVersion("7.8.1").version)
    """
    assert run(source, *RUN_SCRIPT) == "1 0 (7, 8, 1)"


def test_an_array_of_one_element_converts_to_a_number(run):
    source = """
        import math, numpy, pytest

        one = numpy.full((1, 1), 2.5, "f")
        with pytest.raises(TypeError):
            float(numpy.ones(2))
        with pytest.raises(TypeError, match="immutable"):
            numpy.ndarray.anything = 1
        assert one.tostring() == one.tobytes()
        print(float(one), int(one), "%.1f" % one, math.sqrt(one * 10), float(one.view(numpy.matrix)), int(one[0]))
    """
    assert run(source, *RUN_SCRIPT) == "2.5 2 2.5 5.0 2.5 2"


def test_ordinary_programs_give_chainers_losses(tmp_path):
    command = [sys.executable, "-m", "dynchain", "run", "tests/compat/programs.py", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    losses = json.loads((tmp_path / "losses.json").read_text())
    expected = json.loads((ROOT / "tests/data/programs.json").read_text())
    assert losses.keys() == expected.keys()
    for name, values in expected.items():
        assert losses[name] == pytest.approx(values, rel=5e-3 if name == "mixed16" else 1e-4), name


def test_boxes_are_selected_greedily():
    suppresses = numpy.triu(numpy.random.RandomState(0).rand(128, 128) < 0.05, 1)
    expected = []
    for box in range(100):
        expected += [] if suppresses[expected, box].any() else [box]
    mask = numpy.packbits(suppresses[:100], axis=1, bitorder="little").view("<u8").ravel()
    selection, count = select_boxes(mask, 100, 64, numpy.int32(2))
    assert selection[:count].tolist() == expected
