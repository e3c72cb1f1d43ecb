"""The alias changes the whole process, so each test has a process of its own."""

import os
import pathlib
import subprocess
import sys
import textwrap

import pytest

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


def test_cupy_gets_its_cudnn_modules_back(run):
    pytest.importorskip("cupy")
    source = """
        import cupy
        from cupy.cuda import cudnn
        print(cupy.cudnn.__name__, cudnn.__name__, cupy.cuda.cudnn is cudnn, hasattr(cupy, "nothing"))
    """
    assert run(source, *RUN_SCRIPT) == "dynchain.backends.cudnn dynchain.backends.cudnn.libcudnn True False"
