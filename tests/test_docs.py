"""Runs the Python in the documentation, a page at a time, and follows its links.

A page's ```python blocks and `<!-- setup ... -->` comments run in order, in one namespace, in an
empty folder. A block that follows `<!-- not run: reason -->` is only compiled.
"""

import os
import re
import sys
import textwrap
import types
import urllib.parse

import pytest

from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

_PIECE = re.compile(
    r"^[ \t]*<!-- setup[ \t]*\n(?P<setup>.*?)-->"
    r"|(?P<excuse>^[ \t]*<!-- not run: [^>]*\w[^>]*-->\s*?)?"
    r"^[ \t]*(?P<fence>```+)(?P<language>\w*)[^\n]*\n(?P<code>.*?)^[ \t]*(?P=fence)[ \t]*$",
    re.DOTALL | re.MULTILINE,
)


def snippets(text):
    """Yields each piece of Python, padded to keep its line numbers, and whether to run it."""
    for piece in _PIECE.finditer(text):
        group = "code" if piece["setup"] is None else "setup"
        if group == "setup" or piece["language"] in ("python", "py"):
            padding = "\n" * text.count("\n", 0, piece.start(group))
            yield padding + textwrap.dedent(piece[group]), not piece["excuse"]


def anchors(page):
    headings = re.findall(r"^#+ +(.+)$", _PIECE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", text.strip().lower()).replace(" ", "-") for text in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", _PIECE.sub("", page.read_text("utf-8")))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", prose):
        parts = urllib.parse.urlsplit(link)
        if parts.scheme:
            continue
        linked = page.parent / urllib.parse.unquote(parts.path) if parts.path else page
        wants_heading = parts.fragment and linked.suffix == ".md"
        if not linked.exists() or (wants_heading and parts.fragment not in anchors(linked)):
            broken.append(link)
    return broken


@pytest.fixture
def restored_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@each_page
def test_snippets_run(page, tmp_path, monkeypatch, restored_environment):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("documentation")  # Registered, as dataclasses and pickle look it up.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code, runs in snippets(page.read_text("utf-8")):
        compiled = compile(code, str(page), "exec")
        if runs:
            exec(compiled, vars(module))


@each_page
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_runner_finds_every_kind_of_snippet():
    page = (
        "<!-- setup\na = 1\n-->\n```python\nb = 2\n```\n```toml\nc = 3\n```\n"
        "<!-- not run: needs a TPU -->\n\n```python\nd = 4\n```\n"
        "- item\n  ```python\n  e = 5\n  ```"
    )
    found = [(code.count("\n"), code.strip(), runs) for code, runs in snippets(page)]
    assert found == [(2, "a = 1", 1), (5, "b = 2", 1), (13, "d = 4", 0), (17, "e = 5", 1)]


def test_the_link_check_finds_missing_files_and_headings(tmp_path):
    (tmp_path / "other.md").write_text("# The `Big` Picture\n")
    page = tmp_path / "page.md"
    page.write_text(
        "[a](other.md#the-big-picture) [b](other.md#small) [c](gone.md) [d](https://example.org) "
        "`x[0](y)`"
    )
    assert broken_links(page) == ["other.md#small", "gone.md"]
