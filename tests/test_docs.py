"""The docs show what the compiler prints today, and name files and headings that exist."""

import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from programs import program

from benchmarks import publish
from benchmarks.report import Report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_walkthrough_is_current(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path))
    page = (ROOT / "docs/walkthrough.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "walkthrough"})
    (dump,) = tmp_path.iterdir()
    excerpts = re.findall(r"^`(\S+)`:\n\n```\n(.*?)```", page, re.DOTALL | re.MULTILINE)
    assert len(excerpts) == page.count("```") // 2 - 1
    for name, excerpt in excerpts:
        # Lines may be left out, but those that are shown are in order.
        printed = iter(map(str.strip, (dump / name).read_text().splitlines()))
        for line in excerpt.splitlines():
            assert line.strip() in printed, f"{name} now reads:\n{(dump / name).read_text()}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_and_folder_that_a_page_names_exists(page):
    folders = ("src", "tests", "tools", "benchmarks", "examples")
    known = [path.as_posix() for folder in folders for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]
    named = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page.read_text())
    missing = [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in known)]
    assert set(missing) <= {"build/", "code/"}  # the journals' folder, and one inside an archive


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = [text.content for opening, text in pairwise(tokens) if opening.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    inline = [child for token in MarkdownIt().parse(page.read_text()) for child in token.children or ()]
    links = [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]
    for link in links:
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_published_figures_are_the_stored_results():
    assert publish.PAGE.read_text() == publish.page_text()
    assert publish.README.read_text() == publish.readme_text()


@pytest.fixture
def store(monkeypatch, tmp_path):
    """Publishes a run of two cases, of which the second is twice as fast, among results that start empty."""
    monkeypatch.setattr(publish, "RESULTS", tmp_path)

    def store(family, suite, work, speedup, options=""):
        report = Report()
        report.compare(work, "Eager", {"first": speedup, "second": 2})
        results = report.results(f"python -m benchmarks {suite}{options}", "2 threads")
        publish.store(family, "a CPU", suite, results, "abc1234")

    return store


def test_a_new_run_replaces_only_its_own_suite_and_family(store):
    for family, suite, speedup in [("a", "fusion", 9), ("a", "cold", 8), ("b", "fusion", 2), ("a", "fusion", 0.5)]:
        store(family, suite, suite, speedup)
    compared = publish.comparisons(publish.stored_runs())
    assert publish.summary(compared).splitlines()[2:] == [
        "| cold | Eager | a | 2 | 4.00x | 2.00x |",
        "| fusion | Eager | a | 2 | 1.00x | 0.50x |",
        "| fusion | Eager | b | 2 | 2.00x | 2.00x |",
    ]
    assert publish.losses(compared).splitlines()[2:] == ["| fusion | a | first 0.50x |"]


def test_the_readme_shows_the_newest_whole_run_of_each_headline(store):
    store("b", "training", "A training step", 8)
    store("b", "cold", "Cold first call", 8)
    store("a", "training", "A training step", 0.5)
    store("a", "cold", "Cold first call", 50, " --only first")
    store("a", "fusion", "No headline", 2)
    rows = [line for line in publish.readme_text().splitlines() if "| Eager |" in line]
    assert rows == [
        "| A training step | Eager | a | 2 | 1.00x | 0.50x |",
        "| Cold first call | Eager | b | 2 | 4.00x | 2.00x |",
    ]


@pytest.mark.parametrize("suite", ["training", "gpu", "undescribed"])
def test_the_page_links_once_to_each_result_with_its_commit(store, suite):
    store("a", suite, "Work", 2)
    assert publish.page_text().count(f"(../benchmarks/results/a/{suite}.json) at abc1234.") == 1


def test_a_commit_is_marked_dirty_by_changed_code_but_not_by_results(tmp_path):
    def git(*arguments):
        command = [program("git", "git"), "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert publish.checkout_commit(tmp_path) == "unknown"
    git("init")
    git("commit", "--allow-empty", "-m", "Start")
    commit = git("rev-parse", "--short", "HEAD")
    (tmp_path / "benchmarks/results").mkdir(parents=True)
    (tmp_path / "benchmarks/results/new.json").touch()
    assert publish.checkout_commit(tmp_path) == commit
    (tmp_path / "benchmarks/harness.py").touch()
    assert publish.checkout_commit(tmp_path) == f"{commit}-dirty"
