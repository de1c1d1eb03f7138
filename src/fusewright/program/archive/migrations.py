"""Brings the `graph.json` of each earlier format up to the present one. Nothing else knows of earlier formats."""

from collections.abc import Callable

from fusewright.program.archive.graph_json import Json, read_graph
from fusewright.program.archive.weight_facts import write_weight_facts
from fusewright.program.layouts import reads_in_graph
from fusewright.program.weights import WeightFacts


def _from_version_1(data: Json) -> Json:
    """Version 1 had no `quantize`, and no versions for chosen sizes."""
    return {"rounded": [], "specialised": []} | data


def _from_version_2(data: Json) -> Json:
    """Version 2 had one graph and some optional keys, and kept nothing that the model declared or observed."""
    tensors = {at for at, leaf in enumerate(data["leaves"]) if "dtype" in leaf}
    reads = reads_in_graph(read_graph(data["graph"]), len(data["leaves"]))
    added = {
        "graph": data["graph"] | {"conditions": []},
        "further_graphs": [],
        "declared": None,
        "weight_facts": write_weight_facts(WeightFacts()),
        "ordered_keywords": [],
        "layout_reads": [vars(each) for each in reads if each.leaf in tensors],
        "rounded": [{"reason": None} | each for each in data.get("rounded", [])],
    }
    return {"dim_names": {}, "reasons": {}, "specialised": []} | data | added


_STEPS: dict[int, Callable[[Json], Json]] = {1: _from_version_1, 2: _from_version_2}


def upgraded(data: Json, version: int) -> Json:
    while version in _STEPS:
        data = _STEPS[version](data)
        version += 1
    return data
