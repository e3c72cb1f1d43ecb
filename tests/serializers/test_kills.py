"""What a killed save leaves behind."""

import os
import subprocess
import sys

import numpy

from dynchain import serializers

SAVING = """
import sys
from dynchain.utils._files import replacing
with replacing(sys.argv[1]) as temporary, open(temporary, "wb"):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_later_save_clears_it_away_but_spares_one_in_progress(tmp_path):
    def leftovers_after_saving(name):
        serializers.save_npz(tmp_path / name, {"x": numpy.ones(2)})
        return len(list(tmp_path.glob(".partial-*")))

    command = [sys.executable, "-c", SAVING, tmp_path / "model.npz"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        assert leftovers_after_saving("model.npz") == 1
        for path in tmp_path.rglob("*"):
            os.utime(path)
        writer.kill()
    assert [leftovers_after_saving(name) for name in ("other.npz", "model.npz")] == [1, 0]


def test_that_of_another_machine_has_to_be_old(tmp_path):
    for name in ("old", "new"):
        (path := tmp_path / f".partial-{name}" / "model.npz").parent.mkdir()
        path.touch()
        for each in (path, path.parent) if name == "old" else ():
            os.utime(each, (0, 0))
    serializers.save_npz(tmp_path / "model.npz", {"x": numpy.ones(2)})
    assert sorted(os.listdir(tmp_path)) == [".partial-new", "model.npz"]
