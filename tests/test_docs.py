"""Runs each page's ```python blocks in order, as one program. A ```py block is a fragment."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
OUTPUT = re.compile(r"^<!-- output -->\n```\w*\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=page_id)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, request):
    text = page.read_text("utf-8")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    for module in re.findall(r"<!-- needs the module (\S+) -->", text):
        pytest.importorskip(module)
    if "<!-- needs a model server -->" in text:
        url = request.getfixturevalue("llm_url")
        environment.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url)
        environment.update(OPENAI_API_KEY="unused", ANTHROPIC_API_KEY="unused")
    (tmp_path / "example.py").write_text("\n".join(EXAMPLE.findall(text)), "utf-8")
    run = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 0, run.stderr
    for shown in OUTPUT.findall(text):
        assert re.search(".*".join(map(re.escape, shown.split("…"))), run.stdout), run.stdout


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    def exists(path, anchor):
        if not (target := page.parent / (path or page.name)).exists() or not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", EXAMPLE.sub("", page.read_text("utf-8")))
    assert [link for link in links if not exists(*link)] == []
