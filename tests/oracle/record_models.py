"""Stores summaries of the layers of real Chainer's ImageNet networks, with seeded random weights.

oracle/bin/python -m tests.oracle.record_models
"""

import json
from pathlib import Path

import chainer

from tests.models.cases import NETWORKS, run

lines = [f'"{network!r}": {json.dumps(run(chainer, *network), separators=(",", ":"))}' for network in NETWORKS]
(Path(__file__).parents[1] / "data" / "chainer_models.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
