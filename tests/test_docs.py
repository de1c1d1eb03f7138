"""The docs show what the compiler prints today, and name files that exist."""

import re
from pathlib import Path

import pytest

from benchmarks import publish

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


def test_the_published_figures_are_the_stored_results():
    assert publish.PAGE.read_text() == publish.page_text()
    assert publish.README.read_text() == publish.readme_text()


def test_a_new_run_replaces_only_its_own_suite_and_family(monkeypatch, tmp_path):
    monkeypatch.setattr(publish, "RESULTS", tmp_path)
    for family, suite, speedup in [("a", "fusion", 9), ("a", "cold", 8), ("b", "fusion", 2), ("a", "fusion", 0.5)]:
        comparison = {"work": suite, "peers": "Eager", "speedups": {"first": speedup, "second": 2}}
        publish.store(family, "a CPU", suite, {"comparisons": [comparison]})
    assert publish.summary(["fusion", "cold"]).splitlines()[2:] == [
        "| fusion | Eager | a | 2 | 1.00x | 0.50x |",
        "| fusion | Eager | b | 2 | 2.00x | 2.00x |",
        "| cold | Eager | a | 2 | 4.00x | 2.00x |",
    ]
    assert publish.losses(["fusion", "cold"]).splitlines()[2:] == ["| fusion | a | first 0.50x |"]
