import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("page", "written"), [("exchange.md", {"model.onnx", "lstm.onnx"}), ("inspection.md", {"trace.json"})]
)
def test_code_samples_run(page, written, tmp_path, monkeypatch):
    for module in ("torch", "onnx", "onnxruntime") if page == "exchange.md" else ():
        pytest.importorskip(module)
    text, scope = (Path(__file__).parents[2] / "docs" / page).read_text(), {}
    monkeypatch.chdir(tmp_path)
    for sample in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(sample, scope)
    assert {path.name for path in tmp_path.iterdir()} == written
