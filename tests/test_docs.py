"""The docs show what the compiler prints today, and name files that exist."""

import re
from pathlib import Path

import pytest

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
