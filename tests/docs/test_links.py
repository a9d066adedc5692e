"""Every relative link in the docs, the changelog and the notebooks leads somewhere."""

import re

import pytest
from helpers import PROJECT
from pages import PAGES, prose

NOTEBOOKS = [f"notebooks/{path.name}" for path in sorted((PROJECT / "notebooks").glob("*.ipynb"))]


def links(page):
    """List the file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    here = PROJECT / page
    return [((here.parent / file).resolve() if file else here, anchor) for file, anchor in targets]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", *NOTEBOOKS])
def test_links_resolve(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_links_to_every_page():
    assert {PROJECT / page for page in PAGES[1:]} - {file for file, _ in links("README.md")} == set()


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text() for path in (PROJECT / "gputelemetry").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named
    assert named - set(PAGES) == set()
