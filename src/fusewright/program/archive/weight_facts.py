"""`WeightFacts` as JSON. Each fact is a list of names, but `tied`, which has one for each tied weight."""

from dataclasses import fields
from typing import Any

from fusewright.program import limits
from fusewright.program.archive.consistency import expect
from fusewright.program.weights import WeightFacts

_LISTS = [each.name for each in fields(WeightFacts) if each.name not in ("keys", "tied")]


def write_weight_facts(facts: WeightFacts) -> dict[str, Any]:
    return {
        "keys": None if facts.keys is None else list(facts.keys),
        "tied": {name: list(names) for name, names in facts.tied.items()},
        **{fact: sorted(getattr(facts, fact)) for fact in _LISTS},
    }


def read_weight_facts(data: Any) -> WeightFacts:
    return WeightFacts(
        keys=None if data["keys"] is None else _names(data["keys"], "keys"),
        tied={name: _names(names, "tied") for name, names in expect(data["tied"], dict, "tied").items()},
        **{fact: frozenset(_names(data[fact], fact)) for fact in _LISTS},
    )


def _names(data: Any, what: str) -> list[str]:
    for name in expect(data, list, what):
        limits.require(len(expect(name, str, "a name")), limits.NAME_LENGTH, "the length of a name")
    return list(data)
