"""The docs' examples run, their links lead somewhere, and the reference lists every public name."""

import re
import sys
import types
from pathlib import Path

import pytest

import olu

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(text(p))], ids=lambda p: p.name
)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    """Without a source file, as in a notebook or the REPL."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for example in EXAMPLE.findall(text(page)):
        exec(compile(example, f"<{page.name}>", "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", EXAMPLE.sub("", text(page))):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(file), re.MULTILINE)
            anchors = [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, target


def test_the_readme_lists_every_page():
    assert [p.name for p in ROOT.glob("docs/*.md") if p.name not in text(ROOT / "README.md")] == []


@pytest.mark.parametrize(
    "name", ["learners", "ops", "regret", "bounds", "streams", "torch", "optax", "hf", "lightning"]
)
def test_the_reference_has_every_public_name(name):
    words = set(re.findall(r"\w+", text(ROOT / "docs" / "api.md")))
    assert set(getattr(olu, name).__all__) - words == set()
