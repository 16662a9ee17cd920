"""The documentation's examples run, its links resolve, and its generated pages and tables are up to date."""

import re
from pathlib import Path

import pytest
import yaml

import sb3_dpg.trading
from benchmark import RESULTS_DIRECTORY, results_page
from sb3_dpg.benchmark import suites
from scripts import api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    """Return the text of a Markdown file without its fenced code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    """Return the relative links of a Markdown file whose target file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!https:)([^)]+)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    broken_links = ["missing.md", "#missing", "page.md#comment"]
    links = "".join(f"[text]({link})" for link in ["page.md", "#sb3s-allow_pickle", *broken_links])
    (page := tmp_path / "page.md").write_text(f"## SB3's `allow_pickle`\n```sh\n# comment\n```\n{links}")
    assert find_broken_links(page) == broken_links


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    assert find_broken_links(page) == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "tutorial"], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """The tutorial's blocks depend on each other, so it has its own test."""
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, {"__name__": "example"})
        else:
            assert suites.expand_suite(yaml.safe_load(code))


def test_api_reference_is_current_and_has_every_export():
    page = api_reference.render_page()
    assert page == api_reference.PAGE_PATH.read_text(encoding="utf-8"), "run `make docs`"
    assert [name for name in [*sb3_dpg.__all__, *sb3_dpg.trading.__all__] if f"\n### {name}\n" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", [results_page.PAGE_PATH, results_page.README_PATH], ids=lambda path: path.name)
def test_generated_tables_match_records(path):
    page = path.read_text()
    assert "<!-- generated" in page
    assert results_page.render_page(page, RESULTS_DIRECTORY) == page, "run `python -m benchmark report`"
