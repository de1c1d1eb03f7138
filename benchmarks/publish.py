"""Stores results, one file for each CPU family, and writes the docs' figures and the README's chart from them."""

import json
import re
from pathlib import Path
from statistics import geometric_mean

import jinja2

from benchmarks.report import TIMES, markdown_table

FOLDER = Path(__file__).parent
RESULTS, README = FOLDER / "results", FOLDER.parent / "README.md"
PAGE, CHART = FOLDER.parent / "docs" / "benchmarks.md", FOLDER.parent / "docs" / "speed-ups.svg"
# The suites whose means the README repeats.
HEADLINES = (
    "models",
    "serving",
    "untuned",
    "quantised",
    "standalone",
    "fusion",
    "training",
    "generator",
    "recurrent",
    "cold",
)


def store(family, hardware, suite, results):
    """Replaces what the family had for that suite."""
    path = RESULTS / f"{family}.json"
    suites = json.loads(path.read_text())["suites"] if path.exists() else {}
    path.write_text(json.dumps({"hardware": hardware, "suites": suites | {suite: results}}, indent=1) + "\n")


def families():
    return {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}


def runs_of(suite):
    return {family: stored["suites"][suite] for family, stored in families().items() if suite in stored["suites"]}


def comparisons(suites):
    """Each has its `work`, its `peers`, its CPU and its `speedups` by case."""
    return [
        {**comparison, "cpu": family}
        for suite in suites
        for family, run in runs_of(suite).items()
        for comparison in run["comparisons"]
    ]


def summary(suites):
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
            for each in comparisons(suites)
        ]
    )


def losses(suites):
    rows = []
    for each in comparisons(suites):
        lost = sorted((speedup, case) for case, speedup in each["speedups"].items() if round(speedup, 2) < 1)
        if lost:
            cases = ", ".join(f"{case} {TIMES.format(speedup)}" for speedup, case in lost)
            rows.append({"Work": each["work"], "CPU": each["cpu"], "Cases": cases})
    return markdown_table(rows) if rows else "No case is slower than its fastest peer."


def page_text():
    template = jinja2.Template((FOLDER / "page.md.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True)
    return template.render(families=families(), runs_of=runs_of, table=markdown_table, summary=summary, losses=losses)


def readme_text():
    marked = re.compile(r"(?<=<!-- figures -->\n).*(?=\n<!-- end of figures -->)", re.DOTALL)
    return marked.sub(lambda _: summary(HEADLINES), README.read_text())


def draw_chart():
    # Imported late, because only the `bench` extra has it.
    from matplotlib import pyplot, ticker

    rows = comparisons(HEADLINES)[::-1]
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
