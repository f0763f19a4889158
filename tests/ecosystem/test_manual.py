"""What running a page's examples leaves unchecked: its printed output, and its own tests."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def list_code_blocks(page, language):
    text = (DOCS / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DELTA_STORE", raising=False)
    steps = list_code_blocks("tutorial.md", "python")
    exec("\n".join(steps), {})  # noqa: S102
    assert capsys.readouterr().out == "".join(list_code_blocks("tutorial.md", "text"))


def test_the_example_test_passes(make_sync_delta):
    page = {}
    exec(list_code_blocks("testing.md", "python")[0], page)  # noqa: S102
    page["test_a_rejected_refund_is_not_paid"](make_sync_delta)
