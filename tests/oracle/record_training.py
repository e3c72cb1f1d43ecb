"""Records what Chainer 7.8.1 gives for tests/training/scenarios.py, and one of its snapshots.

Run it from the repository's root, with a Python that has Chainer.
"""

import json
import os
import runpy
import shutil
import tempfile

import chainer
import chainer.training.extensions

FOLDER = os.path.join("tests", "data", "training")

scenarios = runpy.run_path(os.path.join("tests", "training", "scenarios.py"))
with tempfile.TemporaryDirectory() as out:
    results = {scenario.__name__: scenarios["plain"](scenario(chainer, out)) for scenario in scenarios["ALL"]}
    shutil.copy(os.path.join(out, "snapshot_iter_5"), os.path.join(FOLDER, "snapshot_chainer.npz"))
with open(os.path.join(FOLDER, "chainer.json"), "w") as file:
    json.dump(results, file, separators=(",", ":"))
