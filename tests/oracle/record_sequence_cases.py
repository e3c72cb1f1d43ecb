"""Records the results of sequence_cases.py under real Chainer 7.8.1.

oracle/bin/python -m tests.oracle.record_sequence_cases
"""

import json
import sys
from pathlib import Path

import chainer

sys.modules["dynchain"] = chainer
from tests.oracle import sequence_cases as cases  # noqa: E402

results = {case: cases.run(case, chainer.get_device(-1)) for case in (*cases.CASES, *cases.RANDOM_CASES)}
lines = [f"{json.dumps(case)}: {json.dumps(result, separators=(',', ':'))}" for case, result in results.items()]
(Path(__file__).parents[1] / "data" / "sequence_cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
