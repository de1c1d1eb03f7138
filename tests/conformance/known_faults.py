"""Reads the list of failures that PyTorch has without us. No other failure counts as a known one."""

from pathlib import Path

from long_runs import SHARED

_LIST = Path(__file__).with_suffix(".txt")


def _listed():
    reasons, reason = {}, None
    for line in _LIST.read_text().splitlines():
        if line.startswith("# "):
            reason = line.removeprefix("# ")
        elif line:
            op, variants, failure = line.split(" ", 2)
            reasons |= {(op, variant, failure): reason for variant in variants.split(",")}
    return reasons


def _entry(key, note):
    op, variant, _ = key.split("/")
    return op, variant, note.partition(" | ")[0]


def settle(journal):
    """Excludes the shared failures that are listed and fails the others. Returns the lines that would list those."""
    listed, unlisted = _listed(), {}
    for key, note in journal.with_status(SHARED).items():
        if (entry := _entry(key, note)) not in listed:
            unlisted.setdefault((entry[0], entry[2]), {})[entry[1]] = None
    journal.exclude_known_faults(lambda key, note: listed.get(_entry(key, note)))
    return [f"{op} {','.join(variants)} {failure}" for (op, failure), variants in unlisted.items()]
