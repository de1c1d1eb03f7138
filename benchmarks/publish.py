"""Stores each run of a suite as `results/<CPU family>/<suite>.json`, and writes the docs' figures from those files."""

import json
import re
import subprocess
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import jinja2

import fusewright
from benchmarks.report import TIMES, markdown_table

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent
RESULTS = FOLDER / "results"
README = ROOT / "README.md"
PAGE = ROOT / "docs" / "benchmarks.md"
CHART = ROOT / "docs" / "speed-ups.svg"
# What a figure depends on. The stored results are not, so that publishing one suite does not mark the next as dirty.
MEASURED_PATHS = ("src", "benchmarks", ":!benchmarks/results")
# The rows of the README's table, by the `work` that a suite gives to `Report.compare`.
HEADLINES = (
    "Pretrained models",
    "Pretrained models, served",
    "Other pretrained models, served",
    'Other pretrained models, served under "high"',
    "Small programs, served",
    "Pretrained models in int8, served",
    "Padded batches, served",
    "Decoding, int8 and int4",
    "Eight users, int8 and int4",
    "Chat over HTTP, int8 and int4",
    "Translation, float32 and int8",
    "Speech recognition, float32 and int8",
    "A training step",
    "Fine-tuning on padded examples",
    "Cold first call",
)


def checkout_commit(root=ROOT):
    """The commit that is checked out, with `-dirty` if the code differs from it, or `unknown` outside a clone."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout.strip()

    try:
        commit = git("rev-parse", "--short", "HEAD")
        changes = git("status", "--porcelain", "--", *MEASURED_PATHS)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return f"{commit}-dirty" if changes else commit


def obstacle():
    """Why a run could not be published, or None. It is asked first, so that no long run is wasted."""
    package = Path(fusewright.__file__).resolve().parent
    if not package.is_relative_to(ROOT / "src"):
        return f"a result records this checkout's commit, but Fusewright is imported from {package}"
    if not find_spec("matplotlib"):
        return "the README's chart needs matplotlib, which `pip install -e '.[bench]'` adds"
    return None


def store(family, hardware, suite, results, commit):
    """Keeps a run, in place of the one that the family had for that suite."""
    run = {"hardware": hardware, "commit": commit, "date": datetime.now(UTC).isoformat(), **results}
    path = RESULTS / family / f"{suite}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n")


def stored_runs():
    """Every run, with its `suite` and its `cpu`, in the order of those two."""
    paths = sorted(RESULTS.glob("*/*.json"), key=lambda path: (path.stem, path.parent.name))
    return [{"suite": path.stem, "cpu": path.parent.name, **json.loads(path.read_text())} for path in paths]


def comparisons(runs):
    """Each has its `work`, its `peers`, its `cpu` and its `speedups` by case."""
    return [{**comparison, "cpu": run["cpu"]} for run in runs for comparison in run["comparisons"]]


def headlines(runs):
    """The newest comparison for each row of the README. A run of chosen cases gives no headline."""
    whole = sorted((run for run in runs if "--only" not in run["command"]), key=lambda run: run["date"])
    newest = {each["work"]: each for each in comparisons(whole)}
    return [newest[work] for work in HEADLINES if work in newest]


def summary(compared):
    return markdown_table(
        [
            {
                "Work": each["work"],
                "Against the fastest of": each["peers"],
                "CPU": each["cpu"],
                "Cases": str(len(each["speedups"])),
                "Speed-up": TIMES.format(geometric_mean(each["speedups"].values())),
                "Worst": TIMES.format(min(each["speedups"].values())),
            }
            for each in compared
        ]
    )


def losses(compared):
    rows = []
    for each in compared:
        lost = sorted((speedup, case) for case, speedup in each["speedups"].items() if round(speedup, 2) < 1)
        if lost:
            cases = ", ".join(f"{case} {TIMES.format(speedup)}" for speedup, case in lost)
            rows.append({"Work": each["work"], "CPU": each["cpu"], "Cases": cases})
    return markdown_table(rows) if rows else "No case is slower than its fastest peer."


def page_text():
    runs = stored_runs()
    compared = comparisons(runs)
    template = jinja2.Template((FOLDER / "page.md.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True)
    return template.render(
        runs=runs,
        machines=sorted({(run["cpu"], run["hardware"]) for run in runs}),
        summary=summary(compared),
        losses=losses(compared),
        table=markdown_table,
    )


def readme_text():
    marked = re.compile(r"(?<=<!-- figures -->\n).*(?=\n<!-- end of figures -->)", re.DOTALL)
    return marked.sub(lambda _: summary(headlines(stored_runs())), README.read_text())


def draw_chart():
    # Imported late, because only the `bench` extra has it.
    from matplotlib import pyplot, ticker

    rows = headlines(stored_runs())[::-1]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusewright"})
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.32 * len(rows)), layout="constrained")
    for line, each in enumerate(rows):
        speedups = list(each["speedups"].values())
        axes.barh(line, geometric_mean(speedups) - 1, left=1, color="#9ec5e8")
        axes.scatter(speedups, [line] * len(speedups), s=10, color="#16436b", zorder=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(rows)), [f"{each['work']} ({each['cpu']})".replace("`", "") for each in rows])
    axes.set_xlabel("Speed-up over the fastest peer: each case, and the geometric mean")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def write_docs():
    PAGE.write_text(page_text())
    README.write_text(readme_text())
    draw_chart()


if __name__ == "__main__":
    write_docs()
