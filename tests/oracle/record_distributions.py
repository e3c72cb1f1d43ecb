"""Evaluates the distributions' cases under real Chainer 7.8.1, and stores the digests.

oracle/bin/python -m tests.oracle.record_distributions
"""

import json
import sys
from pathlib import Path

import chainer

sys.modules["dynchain"] = chainer
from tests.distributions import cases  # noqa: E402
from tests.records import kit  # noqa: E402

chainer.config.type_check = False  # Its MultivariateNormal would refuse float64.
lines = []
for case in cases.PARAMETERS:
    found = {name: kit.digest(y.array) for name, y in cases.quantities(case, *cases.inputs(case)).items()}
    distribution = cases.build(case, cases.parameters(case))
    layout = [distribution.batch_shape, distribution.event_shape, sorted(distribution.params)]
    record = {"quantities": {"sample": kit.digest(cases.draws(case)), **found}, "layout": layout}
    lines.append(f'"{case}": {json.dumps(record, separators=(",", ":"))}')
(Path(__file__).parents[1] / "data" / "chainer_distributions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
