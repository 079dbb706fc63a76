"""Links in the Markdown files, and the pages that the source names, lead somewhere."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.unit

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_SUFFIXES = {"", ".py", ".proto", ".yaml", ".yml", ".toml", ".tpl", ".txt", ".js", ".html"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def exists(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def source_files():
    for folder, subfolders, names in os.walk(ROOT):
        subfolders[:] = [n for n in subfolders if not n.startswith((".", "__")) and n != "build"]
        paths = (Path(folder, name) for name in names)
        yield from (path for path in paths if path.suffix in SOURCE_SUFFIXES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_exists(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not exists(link, page)] == []


def test_every_page_that_the_source_names_exists():
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in source_files()
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert named
    assert sorted(each for each in named if not exists(each[1], ROOT / "README.md")) == []
