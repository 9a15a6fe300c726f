"""The README's example runs as written."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_example_finds_that_the_treatment_helps(monkeypatch):
    monkeypatch.chdir(ROOT)
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec(code.group(1), names)
    # The trial's published finding.
    assert names["posterior"].summary().loc["beta[1]", "95%"] < 0
    assert not names["posterior"].approximate
