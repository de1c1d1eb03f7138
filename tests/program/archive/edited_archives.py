"""Archives with absurd contents and matching checksums. test_archive_limits.py runs this in a process of its own."""

import contextlib
import copy
import hashlib
import json
import random
import resource
import signal
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import fusewright

X = torch.randn(4, 8)


def members(path):
    with zipfile.ZipFile(path) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def rewritten(path, target, manifest=None, contents=None, *, keeps_checksums=False):
    found = members(path) | (contents or {})
    facts = json.loads(found["manifest.json"]) | (manifest or {})
    if not keeps_checksums:
        facts["sha256"] = {name: hashlib.sha256(content).hexdigest() for name, content in found.items()}
    with zipfile.ZipFile(target, "w") as zipped:
        for name, content in (found | {"manifest.json": json.dumps(facts)}).items():
            zipped.writestr(name, content)
    return target


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        first, second = self.linear(x).chunk(2, 1)
        return {"joined": torch.cat([first.relu(), second * 2.5]).view(x.shape[0] * 2, 2, 2).sum(-1)}


def put(*path_and_value):
    *path, last, value = path_and_value

    def edit(data):
        for key in path:
            data = data[key]
        data[last] = value

    return edit


def call(name, *args):
    callee = {"function": name} if name.startswith(("operator.", "vmap.")) else {"op": name}
    return {"call": callee, "args": list(args), "kwargs": {}}


def adding(make_nodes):
    """`make_nodes` is given a function that refers to its own nodes by position."""

    def edit(data):
        graph = data["graph"]
        start = graph["inputs"] + len(graph["nodes"])
        graph["nodes"] += make_nodes(lambda at: {"value": start + at})

    return edit


def nested(wrap, depth, inner=None):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def holding(graph):
    return {"inputs": 0, "nodes": [{"graph": graph}] if graph else [], "results": []}


def in_a_branch(node):
    branch = {"graph": {"inputs": 1, "nodes": [node], "results": {"tuple": [{"value": 0}]}}}
    cond = {"call": {"op": "higher_order.cond"}, "kwargs": {}}
    return adding(lambda v: [branch, branch, cond | {"args": [True, v(0), v(1), {"tuple": [ARGUMENT]}]}])


def symbol(**changes):
    return lambda data: next(iter(data["symbols"].values())).update(changes)


def size(formula):
    return lambda data: put("leaves", 0, "sizes", 1, formula.replace("ROWS", next(iter(data["symbols"]))))(data)


def repeated_result(data):
    graph = data["graph"]
    graph["results"] = [{"value": graph["inputs"] + len(graph["nodes"])}]
    graph["nodes"].append(call("aten.repeat.default", ARGUMENT, [10**9, 1]))


def repeating(start, name, count, arguments=lambda last: (last, last)):
    return adding(lambda v: [start, *(call(name, *arguments(v(at))) for at in range(count))])


ARGUMENT, ROWS = {"value": 0}, call("aten.sym_size.int", {"value": 0}, 0)
LONG = call("aten.empty.memory_format", [10**9])
# Each edit of graph.json, and what its error must say.
EDITS = {
    "negative size": (put("leaves", 0, "sizes", 1, -1), "is negative"),
    "huge size": (put("leaves", 0, "sizes", 1, 10**30), "a size is"),
    "other size": (put("leaves", 0, "sizes", 1, 9), "cannot be compiled"),
    "float size": (put("leaves", 0, "sizes", 1, 8.0), "a formula must be"),
    "unknown symbol": (size("zz"), "unknown symbol zz"),
    "fractional size": (size("ROWS / 3"), "is not an integer"),
    "undefined size": (size("8 // (ROWS - 4)"), "cannot be compiled"),
    "size of high degree": (size("((ROWS - 3)**30)**30"), "degree"),
    "no size for a symbol": (put("leaves", 0, "sizes", 0, 4), "no argument has the symbol"),
    "huge rank": (put("leaves", 0, "sizes", [1] * 1000), "number of sizes"),
    "layout for a dtype": (put("leaves", 0, "dtype", "strided"), "dtype must be"),
    "no leaves": (put("leaves", []), "1 leaves, but 0"),
    "huge example": (symbol(example=10**15), "bytes in a tensor"),
    "example out of range": (symbol(low=9, high=3), "its example is 4"),
    "many symbols": (put("symbols", {f"s{n}": {"low": 0, "high": 1, "example": 1} for n in range(2000)}), "symbols"),
    "positional": (put("positional", 10**9), "cannot be positional"),
    "three results": (put("results", {"kind": "tuple", "children": [None] * 3}), "1 results, but 3"),
    "keys missing": (put("results", "keys", []), "cannot have the keys"),
    "deep tree": (put("results", nested(lambda x: {"kind": "list", "children": [x]}, 200)), "depth of nesting"),
    "wrong class": (lambda data: data["results"].update({"kind": "object", "class": "builtins:dict"}), "cannot make"),
    "tower of powers": (put("conditions", ["9**9**9 > 0"]), "bits in an integer"),
    "product of powers": (put("conditions", ["*".join(["9**999"] * 99)]), "bits in an integer"),
    "rounding": (put("conditions", ["round(1, -10**9)"]), "not arithmetic"),
    "shift": (put("conditions", ["1 << 10**12"]), "not arithmetic"),
    "long formula": (put("conditions", ["1" + " " * 10**5]), "length of a formula"),
    "deep formula": (put("conditions", ["-" * 300 + "1"]), "depth of a formula"),
    "deeper formula": (put("conditions", ["-" * 10**4 + "1"]), "nested too deeply"),
    "long reason": (put("reasons", {"1": "x" * 10**5}), "length of a reason"),
    "many conditions": (put("conditions", ["1"] * 10**5), "number of conditions"),
    "dividing by zero": (put("conditions", ["1 // 0 > 0"]), "captured for sizes with"),
    "huge weight": (put("weights", 0, "sizes", [10**6, 10**6]), "is torch.float32"),
    "weight on a missing GPU": (put("weights", 0, "device", "cuda:99"), "no such GPU"),
    "weight without data": (put("weights", 0, "device", "meta"), "must have data"),
    "many inputs": (put("graph", "inputs", 10**9), "1000000000 inputs"),
    "many inner inputs": (adding(lambda v: [{"graph": holding(None) | {"inputs": 10**9}}]), "inputs and nodes"),
    "many nodes": (adding(lambda v: [{}] * 300_000), "inputs and nodes"),
    "deep subgraphs": (adding(lambda v: [{"graph": nested(holding, 30)}]), "depth of subgraphs"),
    "later value": (adding(lambda v: [call("aten.relu.default", v(0))]), "is used where only"),
    "negative value": (put("graph", "results", [{"value": -1}]), "is used where only"),
    "power": (adding(lambda v: [call("operator.pow", 9, 10**9)]), "bits in an integer"),
    "power in a branch": (in_a_branch(call("operator.pow", 9, 10**9)), "bits in an integer"),
    "left shift": (adding(lambda v: [call("operator.lshift", 1, 10**11)]), "bits in an integer"),
    "squares": (repeating(call("operator.add", 1, 2), "operator.mul", 99), "bits in an integer"),
    "squares of one": (repeating(call("aten.sym_stride.int", ARGUMENT, 1), "operator.mul", 99), "degree"),
    "repeated list": (adding(lambda v: [call("operator.mul", [0], 10**10)]), "only to numbers"),
    "padded text": (adding(lambda v: [call("operator.mod", "%9999999999d", 1)]), "only to numbers"),
    "TorchScript's lists": (adding(lambda v: [call("aten.mul.left_t", [0], 10**10)]), "not an operator on tensors"),
    "indexed number": (adding(lambda _: [call("operator.getitem", 3, 0)]), "3 cannot be indexed"),
    "doubled lists": (repeating(ROWS, "operator.getitem", 99, lambda last: ([[last, last]], 0)), "takes or returns"),
    "huge tensor": (adding(lambda v: [call("aten.repeat.default", ARGUMENT, [10**7] * 2)]), "bytes in a tensor"),
    "huge result": (repeated_result, "bytes in a result"),
    "many sections": (adding(lambda v: [call("aten.tensor_split.sections", ARGUMENT, 10**9)]), "steps in"),
    "many rows": (adding(lambda v: [LONG, call("aten.unbind.int", v(0))]), "steps in"),
    "fault inside vmap": (
        adding(
            lambda v: [call("vmap.vmap_increment_nesting", 2, "error"), call("aten.mm.default", ARGUMENT, ARGUMENT)]
        ),
        "cannot be compiled",
    ),
}
_ABSURD = [None, True, -1, 0, 1, 3, 65, 10**6, 10**12, 2**63, 10**30, 0.5, 1e308, "", "zz", "9**9**9", "\ud800", [], {}]


def _places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from _places(data[key])


def mutate(data, rng):
    places = list(_places(data))
    (holder, key), (other, other_key) = rng.choices(places, k=2)
    if (chance := rng.random()) < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[other_key] if chance < 0.4 else rng.choice(_ABSURD))


def edited(path, target, edit):
    edit(data := json.loads(members(path)["graph.json"]))
    return rewritten(path, target, contents={"graph.json": json.dumps(data).encode()})


def outcome(path, recompile, arguments=(X,)):
    """The message of the FusewrightError, or "ran". Anything else ends the process."""
    signal.alarm(120)
    try:
        repr(program := fusewright.load(path, recompile))
        program(*arguments)
    except fusewright.FusewrightError as error:
        return str(error)
    return "ran"


@contextlib.contextmanager
def _zipped_again(path, target, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(target, "w", method) as zipped:
        for name, content in members(path).items():
            zipped.writestr(name, content)
        yield zipped


def containers(good, bad):
    """Writes each to `bad`, and yields what its outcome must say."""
    for manifest, message in [
        ({"threads": 10**30}, "number of threads"),
        ({"weights": ["weights/0000.safetensors"] * 10**5}, "listed twice"),
        ({"weights": 10**9}, "must be of type list"),
    ]:
        rewritten(good, bad, manifest)
        yield message
    rewritten(good, bad, contents={"graph.json": b"[" * 10**6})
    yield "depth of nesting"
    rewritten(good, bad, contents={"graph.json": b'"' + b'\\"' * 10**6})
    yield "Unterminated string"
    rewritten(good, bad, contents={"weights/0000.safetensors": (10**12).to_bytes(8, "little")})
    yield "its weights"
    for name in [name for name in members(good) if name.startswith("code/")]:
        rewritten(good, bad, contents={name: b"[]"})
        yield "ran"  # since the code is no longer what was sealed
    with _zipped_again(good, bad, zipfile.ZIP_DEFLATED):
        pass
    yield "ran"
    with _zipped_again(good, bad, zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("zeros", bytes(20 << 20))
    yield "unpacked size"
    with _zipped_again(good, bad, zipfile.ZIP_BZIP2):
        pass
    yield "other than deflate"
    with _zipped_again(good, bad) as zipped:
        zipped.writestr("shared", bytes(1 << 20))
        zipped.filelist += [zipped.getinfo("shared")] * 99
    yield "unpacked size"


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (1 << 30), resource.RLIM_INFINITY))


def main(folder, mutations):
    good, bad, rng = Path(folder, "good.fw"), Path(folder, "bad.fw"), random.Random(0)
    fusewright.compile(Sample(), (X,), dynamic_shapes=({0: Dim("rows", min=2)},), threads=1).save(good)
    cap_memory()
    found = {
        "edits": {
            name: [outcome(edited(good, bad, edit), False), outcome(bad, True)] for name, (edit, _) in EDITS.items()
        },
        "containers": [(message, outcome(bad, False)) for message in containers(good, bad)],
        "mutations": [
            outcome(edited(good, bad, lambda data: mutate(data, rng)), rng.random() < 0.5) for _ in range(mutations)
        ],
        "afterwards": outcome(good, True),
        "vmap": torch._C._functorch.get_dynamic_layer_stack_depth(),
    }
    print(json.dumps(found))
