"""The manual's code runs as written, and its links lead somewhere."""

import re
import runpy
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
import torch
from markdown_it import MarkdownIt

import pyrofed

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [
    *ROOT.glob("*.md"),
    *DOCS,
    *sorted(ROOT.glob("models/**/*.md")),
    *ROOT.glob("notebooks/*.md"),
]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def parse(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = nbformat.reads(text, 4).cells
        text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return MarkdownIt("commonmark").enable("table").parse(text)


def python_blocks(page):
    return [t for t in parse(page) if t.type == "fence" and t.info.startswith("py")]


def run(page):
    """Run the page's blocks in order. Tracebacks give the page's own line numbers."""
    names = {"__name__": "__main__"}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for block in python_blocks(page):
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)
    return names


def links(page):
    inline = (child for token in parse(page) for child in token.children or ())
    found = (urlsplit(t.attrs.get("href") or t.attrs.get("src") or "") for t in inline)
    return [link for link in found if not link.scheme and (link.path or link.fragment)]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = parse(page)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def name(page):
    return str(page.relative_to(ROOT))


def test_the_readme_needs_no_files_and_finds_that_the_treatment_helps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    posterior = run(README)["posterior"]
    # The trial's published finding.
    assert posterior.summary().loc["effect", "95%"] < 0
    assert not posterior.approximate


@pytest.mark.parametrize("page", [p for p in PAGES if p != README and python_blocks(p)], ids=name)
def test_a_pages_code_runs_in_a_clone(page, tmp_path, monkeypatch):
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for link in links(page):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_api_page_is_current_and_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert page == runpy.run_path(str(ROOT / "docs/api.py"))["page"](), "Run `make docs`."
    for public in pyrofed.__all__:
        assert re.search(rf"^(### |## pyrofed\.|- `){public}\b", page, re.MULTILINE), public
