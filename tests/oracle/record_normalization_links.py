"""Runs the normalization links' scenarios under real Chainer 7.8.1, and stores the digests.

oracle/bin/python -m tests.oracle.record_normalization_links
"""

import json
import sys
from pathlib import Path

import chainer

sys.modules["dynchain"] = chainer
from tests.links.normalization_scenarios import SCENARIOS, history  # noqa: E402

lines = [f'"{name}": {json.dumps(history(name), separators=(",", ":"), sort_keys=True)}' for name in SCENARIOS]
(Path(__file__).parents[1] / "data" / "chainer_normalization_links.json").write_text(
    "{\n" + ",\n".join(lines) + "\n}\n"
)
