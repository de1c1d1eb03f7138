"""Someone else's archive is data. Each of these is edited here, which breaks its seal, and does harmless things."""

import json
import pickle
import random
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
from edited_archives import ARGUMENT, adding, call, edited, in_a_branch, members, put, rewritten
from helpers import run_python
from served_models import Encoded, Encoder, assert_same, sentences
from test_archive import Everything
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app
from fusewright.generation import Generator
from fusewright.program.archive import allowed_ops
from fusewright.program.archive.operand_checks import check_operands

aten = torch.ops.aten
X = torch.randn(4, 8)
NEEDS_TRUST = "which only a trusted archive may.*trust=True"
GENERATOR = Path(__file__).parents[2] / "generation" / "version2.fw"


def foreign(program, path):
    program.save(path)
    return rewritten(path, path, {"seal": None})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    program = fusewright.compile(lambda x, mode: {"y": x + 1}, (X, "fast"))
    return foreign(program, tmp_path_factory.mktemp("plain") / "plain.fw")


def one_call(name, *args, **kwargs):
    return adding(lambda _: [call(name, *args) | {"kwargs": kwargs}])


REFUSED_OPS = """
    aten.from_file.default aten.save.default aten._print.default aten.warn.default aten.manual_seed.default
    aten.index.list_Tensor aten.set_.source_Tensor aten.set_data.default aten.resize_.default aten._lazy_clone.default
    aten._reshape_alias.default aten._unsafe_index_put.default aten._sparse_coo_tensor_unsafe.default
    aten.sparse_coo_tensor.indices aten._nested_view_from_buffer.default aten.max_pool2d_with_indices_backward.default
    aten.embedding_dense_backward.default aten.mkldnn_rnn_layer.default aten.lstm.data aten._foreach_resize_.default
    prim.Print.default prims.as_strided.default profiler._record_function_exit.default debugprims.load_tensor.default
    inductor.resize_storage_bytes_.default inductor._reinterpret_tensor.default quantized.embedding_bag_byte.default
    _c10d_functional.all_reduce.default c10d.barrier.default higher_order.print higher_order.flat_apply
    fusewright.keep.default
"""


@pytest.mark.parametrize("name", REFUSED_OPS.split())
def test_an_op_that_does_more_than_compute_is_refused(plain, name, tmp_path):
    import fusewright.distributed  # which registers operators

    # One that this PyTorch has only inside TorchScript, or not at all, is refused before its name is looked at.
    absent = "not an operator on tensors|import whatever defines it"
    with pytest.raises(fusewright.FusewrightError, match=f"{NEEDS_TRUST}|{absent}"):
        fusewright.load(edited(plain, tmp_path / "bad.fw", one_call(name, ARGUMENT)))


def making_a_file(marker):
    node = call("aten.from_file.default", str(marker), True, 4)
    return node | {"kwargs": {"dtype": {"torch": "uint8"}, "device": {"device": "cpu"}}}


FROM_FILE = {"op": "aten.from_file.default"}
HIDING_PLACES = {
    "call": lambda node: adding(lambda _: [node]),
    "branch": in_a_branch,
    "argument": lambda node: one_call("higher_order.auto_functionalized", FROM_FILE, filename=node["args"][0]),
    "nested": lambda _: one_call("aten.add.Tensor", ARGUMENT, [{"tuple": [FROM_FILE]}]),
    "constant": lambda _: adding(lambda _: [{"constant": FROM_FILE}]),
    "fixed": lambda _: put("leaves", 1, {"fixed": FROM_FILE}),
    "result": lambda _: put("graph", "results", [FROM_FILE]),
    "context": lambda _: put("results", "context", [FROM_FILE]),
    "function": lambda _: put("leaves", 1, {"fixed": {"dict": [[1, {"slice": [{"function": "round"}, 1, 1]}]]}}),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("recompile", [False, True])
def test_an_op_is_found_wherever_it_lies(plain, place, recompile, tmp_path):
    path = edited(plain, tmp_path / "bad.fw", HIDING_PLACES[place](making_a_file(marker := tmp_path / "marker")))
    # PyTorch 2.11 cannot even make a graph whose result is an operator.
    message = f"SyntaxError|{NEEDS_TRUST}" if place == "result" else NEEDS_TRUST
    with pytest.raises(fusewright.FusewrightError, match=message):
        fusewright.load(path, recompile)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (one_call("aten.empty.memory_format", [2, 2], layout={"torch": "sparse_csr"}), "sparse_csr"),
        (one_call("aten.view.dtype", ARGUMENT, {"torch": "qint32"}), "qint32"),
        (one_call("aten.empty.memory_format", [2, 2], layout=2), "does not name the layout"),
        (one_call("aten.view.dtype", ARGUMENT, 14), "does not name the dtype"),
        (one_call("aten._assert_async.msg", ARGUMENT, "\x01" * 99), "control characters"),
        (one_call("aten.add.Tensor", ARGUMENT, **{"other=print(), alpha": 1}), "not keywords"),
        (one_call("aten.add.Tensor.__class__.__call__", ARGUMENT), "not the name of an operator"),
        (one_call("aten.as_strided.default", ARGUMENT, [99, 99], [99, 1]), "out of bounds"),
    ],
    ids=range(8),
)
def test_values_that_are_more_than_data_are_refused(plain, edit, message, tmp_path):
    def returning_it(data):
        edit(data)
        data["graph"]["results"] = [{"value": data["graph"]["inputs"] + len(data["graph"]["nodes"]) - 1}]

    with pytest.raises(RuntimeError, match=message):
        fusewright.load(edited(plain, tmp_path / "bad.fw", returning_it))(X, "fast")


@pytest.mark.parametrize("name", ["inspect", "bench", "build"])
def test_commands_follow_the_same_rule(plain, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fusewright.Program, "build", lambda *_: 1 / 0)  # loading is all that is in question
    words = [name, str(edited(plain, tmp_path / "bad.fw", one_call("aten._reshape_copy.default", ARGUMENT, [32])))]
    words += ["--seconds", "0"] if name == "bench" else []
    refused, trusted = (CliRunner().invoke(app, [*words, *options]) for options in ([], ["--trust"]))
    assert (refused.exit_code, refused.stderr.count("\n")) == (1, 1) and "--trust" in refused.stderr
    assert "ZeroDivisionError" in trusted.stderr if name == "build" else trusted.exit_code == 0


def test_every_namespace_that_importing_pytorch_registers_is_known():
    """A new one would pass for custom ops, so a PyTorch that adds any must be looked at."""
    source = """
import torch, torch._dynamo, torch._inductor.lowering, torch.distributed.fsdp, torch.distributed.tensor, torch.onnx
print(*{each.name.partition("::")[0] for each in torch._C._jit_get_all_schemas()})
"""
    computing = {"aten", "prims", "quantized_decomposed"}
    assert set(run_python(source).stdout.split()) - computing - allowed_ops._RESERVED == set()


def test_an_op_that_the_process_has_registered_is_called(tmp_path):
    @torch.library.custom_op("untrusted_test::add_into", mutates_args=("total",))
    def add_into(total: torch.Tensor, x: torch.Tensor) -> None:
        total += x

    def model(x):
        add_into(total := x * 2, x)
        return total

    assert_same(fusewright.load(foreign(fusewright.compile(model, (X,)), tmp_path / "custom.fw"))(X), X * 3)


class Layers(nn.Module):
    """Has each op that gets a check of its operands."""

    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(8, 4, 2, bidirectional=True, batch_first=True), nn.BatchNorm1d(3)
        self.linear, self.bag = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.EmbeddingBag(5, 8)

    def forward(self, x):
        x = self.linear(self.norm(self.lstm(x)[0]))
        x = torch.fft.irfft(torch.fft.rfft(functional.scaled_dot_product_attention(x, x, x)))
        x = functional.rrelu(functional.bilinear(x, x, torch.eye(8).expand(8, 8, 8)))
        bags = self.bag(torch.tensor([1, 4, 2]), torch.tensor([0, 1]))
        return (
            x.repeat_interleave(torch.tensor([2, 0, 1]), 1, output_size=3),
            bags,
            functional.interpolate(x[None], scale_factor=0.7, mode="bilinear", antialias=True),
        )


@pytest.mark.parametrize("is_decomposed", [False, True])
@torch.no_grad()
def test_real_layers_pass_their_checks(is_decomposed, tmp_path):
    model, x = Layers().eval(), torch.randn(2, 3, 8)
    source = torch.export.export(model, (x,)).run_decompositions() if is_decomposed else model
    path = foreign(fusewright.compile(source, (x,)), tmp_path / "layers.fw")
    (loaded := fusewright.load(path)).save(tmp_path / "again.fw")
    assert_same(loaded(x), model(x))
    before, after = (json.loads(members(each)["graph.json"])["graph"] for each in (path, tmp_path / "again.fw"))
    assert [node["call"] for node in before["nodes"]] == [node["call"] for node in after["nodes"]]


def test_every_kind_of_node_gives_the_same_answers(tmp_path):
    program = fusewright.compile(Everything(), (x := torch.randn(2, 3, 6, 6),))
    torch.testing.assert_close(fusewright.load(foreign(program, tmp_path / "all.fw"))(x), program(x), rtol=0, atol=0)


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


def integers(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


UNCHECKED_BY_ATEN = [
    (aten._native_batch_norm_legit_no_training.default, *ones((2, 9), 9, 9, 1, 9), 0.1, 1e-5),
    (aten.native_batch_norm.default, torch.ones(2, 9), None, None, None, None, False, 0.1, 1e-5),
    (aten._weight_norm.default, *ones((9, 2), (1, 1)), 0),
    (aten.scaled_dot_product_attention.default, *ones((1, 1, 2, 8), (1, 1, 9, 8), (1, 1, 1, 8))),
    (aten.lstm.input, *ones((2, 9, 3)), ones((1, 1, 2), (1, 1, 2)), ones((8, 3), (8, 2)), False, 1, 0, *[False] * 3),
    (aten._weight_int4pack_mm_for_cpu.default, *ones((1, 64)), torch.ones(16, 1).byte(), 32, *ones((2, 16, 2))),
    (aten._weight_int8pack_mm.default, *ones((1, 3)), torch.ones(4, 3).char(), *ones(4)),
    (aten._fft_c2r.default, torch.ones(2).cfloat(), [0], 0, 99),
    (aten._fft_r2c.default, torch.ones(2), [7], 0, True),
    (aten.repeat_interleave.Tensor, integers(99, -98)),
    (aten.embedding_bag.default, torch.ones(5, 2), integers(0, 1, 2), integers(0, -99, 2)),
    (aten._embedding_bag.default, torch.ones(5, 2), integers(0, 1, 2), integers()),
    (aten._embedding_bag.default, torch.ones(5, 2), integers(0, 1, 2), integers(0), False, 7),
    (aten._upsample_bilinear2d_aa.default, torch.ones(1, 1, 4, 4), [4, 99], False, 1.0, 1.0),
    (aten.lu_unpack.default, torch.ones(9, 9), integers(1, dtype=torch.int32)),
    (aten.linalg_eigvals.default, torch.full((5, 5), torch.nan)),
    (aten._trilinear.default, *ones((2, 2), (2, 2, 2), (2, 2)), [1, 3], [0], [1, 2], [2, 3], 99),
    (aten.rrelu_with_noise_functional.default, *ones(99, 1), 0.1, 0.3, True),
]


@pytest.mark.parametrize("case", UNCHECKED_BY_ATEN, ids=lambda case: str(case[0]))
def test_operands_that_would_lead_aten_astray_are_refused(case):
    options = {"output_size": 1} if case[0] is aten.repeat_interleave.Tensor else {}
    with pytest.raises(RuntimeError, match=r"wrong|needs|must|bad"):
        check_operands(*case, **options)


def test_operands_are_checked_at_sizes_that_no_version_serves(tmp_path):
    """The statistics fit at the example's sizes, and at no others."""
    shapes = ({1: Dim("channels", min=2)}, {0: Dim("statistics", min=2)})
    program = fusewright.compile(lambda x, mean: x.sum() + mean.sum(), (X, torch.ones(8)), dynamic_shapes=shapes)
    mean = {"value": 1}
    edit = one_call("aten._native_batch_norm_legit_no_training.default", ARGUMENT, None, None, mean, mean, 0.1, 1e-5)
    loaded = fusewright.load(edited(foreign(program, tmp_path / "norm.fw"), tmp_path / "norm.fw", edit))
    assert_same(loaded(X, torch.ones(8)), X.sum() + 8)
    with pytest.raises(RuntimeError, match="running_mean has the wrong shape"):
        loaded(X, torch.ones(2))


def test_no_op_can_move_the_state_that_compiled_code_points_to(tmp_path):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x.sum()) * 1

    program = fusewright.compile(Total(), (torch.ones(4),), dynamic_shapes=({0: Dim("length", min=2)},))
    edit = one_call("aten.abs.out", ARGUMENT, out={"value": 1})
    loaded = fusewright.load(edited(foreign(program, tmp_path / "total.fw"), tmp_path / "total.fw", edit))
    state = loaded._instance.state["total"]
    before = state.data_ptr(), state.shape
    with pytest.raises(RuntimeError, match="not resizable"):
        fusewright.program.unfused.run_unfused(loaded._instance.model, [torch.ones(99_999)], {"total": state})
    assert (state.data_ptr(), state.shape) == before


def as_class(name, keys=("y",)):
    return lambda data: data["results"].update({"kind": "object", "class": name, "keys": list(keys)})


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Importing the module `marking` makes this file."""
    source = f"open({str(tmp_path / 'marker')!r}, 'w').close()\n"
    (tmp_path / "marking.py").write_text(f"{source}import collections\nResult = collections.namedtuple('Result', 'y')")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "marker"
    sys.modules.pop("marking", None)


def test_no_module_is_imported_however_the_program_is_passed_on(plain, marker, tmp_path):
    path = edited(plain, tmp_path / "class.fw", as_class("marking:Result"))
    (program := fusewright.load(path)).save(again := tmp_path / "again.fw")
    fusewright.load(again).save(again)
    copies = fusewright.load(again), fusewright.load(again, recompile=True), pickle.loads(pickle.dumps(program))
    for each in (program, *copies):
        result = each(X, "fast")
        assert_same([result.y, result["y"], result[0], *result[:1], *pytree.tree_leaves(result)], [X + 1] * 5)
    assert CliRunner().invoke(app, ["bench", str(path), "--seconds", "0"]).exit_code == 0
    assert not marker.exists()
    assert type(fusewright.load(path, trust=True)(X, "fast")).__name__ == "Result" and marker.exists()


def test_a_class_that_the_process_has_imported_is_used(tmp_path):
    model, inputs = Encoder(), sentences(3, 9)
    result = fusewright.load(foreign(fusewright.compile(model, inputs), tmp_path / "encoder.fw"))(*inputs)
    assert (type(result), type(result.extremes).__name__) == (Encoded, "Pair")
    assert_same(result, model(*inputs))


def test_no_code_of_an_imported_module_or_class_is_run(plain, tmp_path, monkeypatch):
    ran, module = [], types.ModuleType("imported")

    def note(*_):
        ran.append(None)

    module.__getattr__ = lambda name: note() if name == "Lazy" else object.__getattribute__(module, name)
    fields = {"__annotations__": {"y": object}}
    module.Made = type("Made", (), {"_fields": ("y",), "__init__": note})
    module.Named = type("Named", (tuple,), {"_fields": ("y",), "__new__": note})
    module.Dropped = dataclass(type("Dropped", (), {**fields, "__del__": note}))
    module.Set = dataclass(type("Set", (), {**fields, "y": property(note, note)}))
    monkeypatch.setitem(sys.modules, "imported", module)
    for name in ("Lazy", "Made", "Named", "Dropped", "Set"):
        path = edited(plain, tmp_path / "class.fw", as_class(f"imported:{name}"))
        assert_same(fusewright.load(path)(X, "fast")[0], X + 1)
    assert ran == []


@pytest.mark.parametrize(("context", "is_used"), [(["y"], True), ({"dict": [["a", "b"]]}, False), (["a:b"], False)])
def test_a_registered_class_is_given_no_context_but_names(plain, context, is_used, tmp_path, monkeypatch):
    module, given = types.ModuleType("imported"), []
    module.Registered = type("Registered", (), {})
    node = types.SimpleNamespace(unflatten_fn=lambda parts, context: given.append(context) or parts)
    monkeypatch.setitem(pytree.SUPPORTED_NODES, module.Registered, node)
    monkeypatch.setitem(sys.modules, "imported", module)
    path = edited(plain, tmp_path / "class.fw", as_class("imported:Registered"))
    assert_same(fusewright.load(edited(path, path, put("results", "context", context)))(X, "fast")[0], X + 1)
    assert given == [context] * is_used


def test_a_report_opens_no_file_that_the_archive_names_and_its_text_stays_text(plain, tmp_path):
    (secret := tmp_path / "settings.py").write_text("password = 'swordfish'")

    def edit(data):
        data["graph"]["nodes"][0].update(file=str(secret), line=1)
        data["parameters"][0]["name"] = "x\x1b[2J"

    words = ["inspect", str(edited(plain, tmp_path / "file.fw", edit)), "--html", str(page := tmp_path / "page.html")]
    shown = CliRunner().invoke(app, words, color=True).stdout
    assert "settings.py" in page.read_text() and "swordfish" not in shown + page.read_text()
    assert "not yours" in shown and "\x1b[2J" not in shown


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    program = fusewright.compile(nn.Linear(128, 64, bias=False), (torch.randn(3, 128),), quantize="int8")
    return foreign(program, tmp_path_factory.mktemp("rounded") / "rounded.fw")


def test_codes_that_would_saturate_a_kernel_are_refused(rounded, tmp_path):
    weights = safetensors.torch.load(members(rounded)[shard := "weights/0000.safetensors"])
    weights["weight"][1, 1, 8:, 5, 2:] = 128 + 46
    with pytest.raises(fusewright.FusewrightError, match="norm above 181"):
        fusewright.load(rewritten(rounded, tmp_path / "bad.fw", contents={shard: safetensors.torch.save(weights)}))


@pytest.mark.parametrize("seed", range(12))
def test_a_rounded_weight_that_claims_other_sizes_is_refused(rounded, seed, tmp_path):
    rng = random.Random(seed)

    def edit(data):
        (node,) = (each for each in data["graph"]["nodes"] if each["call"] == {"op": "fusewright.dequantize.default"})
        numbers = rng.choice(node["args"][5:])
        numbers = numbers["tuple"] if isinstance(numbers, dict) else numbers
        numbers[rng.randrange(2)] = rng.choice([-1, 0, 2, 65, 4096, 2**40])

    with pytest.raises(fusewright.FusewrightError, match=r"cannot be compiled|past the limits"):
        fusewright.load(edited(rounded, tmp_path / "bad.fw", edit))


@pytest.mark.parametrize(
    "change",
    [{"max_length": 999}, {"batch_size": 0}, {"max_length": 2**61}, {"vocabulary": 2**64}, {"chunk": "1;"}],
    ids=str,
)
def test_a_generator_whose_facts_exceed_its_graph_is_refused(change, tmp_path):
    facts = json.dumps(json.loads(members(GENERATOR)["generation.json"]) | change).encode()
    with pytest.raises(fusewright.FusewrightError, match=r"generation\.json"):
        Generator.load(rewritten(GENERATOR, tmp_path / "bad.fw", contents={"generation.json": facts}))


@pytest.mark.parametrize(
    ("tables", "mask", "finish", "changes", "message"),
    [
        (torch.int64, torch.float64, torch.Tensor.float, {}, "passes a mask"),
        (torch.int8, torch.bool, torch.Tensor.float, {}, "passes tables"),
        (torch.int64, torch.bool, torch.Tensor.half, {}, "float32 logits"),
        (torch.int64, torch.bool, lambda x: x.float()[:, :0], {}, "float32 logits"),
        (torch.int64, torch.bool, torch.Tensor.float, {"max_length": 17}, "from 1 to 17 tokens"),
        (torch.int64, torch.bool, torch.Tensor.float, {"layout": "packed"}, "from 2 to 256 texts"),
        (torch.int64, torch.bool, torch.Tensor.float, {"cache_tensors": 2}, "fewer tensors than its cache has"),
        (torch.int64, torch.bool, torch.Tensor.float, {"layout": None}, "Generator of version 2"),
    ],
    ids=range(8),
)
def test_a_generator_whose_graph_is_no_step_is_refused(tables, mask, finish, changes, message, tmp_path):
    new, whole, wanted = (Dim(name, min=1, max=16) for name in ("new", "whole", "wanted"))
    arguments = {
        torch.ones(1, 3, 7, dtype=torch.int64): {1: new},
        torch.ones(2, 4, dtype=tables): {1: Dim("blocks", min=2)},
        torch.ones(2, 5, dtype=mask): {1: whole},
        torch.ones(2, dtype=torch.int64): {0: wanted},
        torch.ones(6, 8): {0: Dim("pool", min=2)},
    }
    sizes = (tuple(arguments.values()),)
    program = fusewright.compile(lambda *each: finish(each[3][:, None] + 1), [*arguments], dynamic_shapes=sizes)
    facts = {
        **{"max_length": 16, "batch_size": 1, "chunk": 16, "vocabulary": 9, "config": {}, "layout": "single"},
        **{"cache_tensors": 1, "state_tensors": 0, "takes_positions": True, "rereads": False},
        **dict.fromkeys(("cache_bytes", "rescales_after", "source")),
        **changes,
    }
    if facts["layout"] is None:
        del facts["layout"]
    path = foreign(program, tmp_path / "step.fw")
    with pytest.raises(fusewright.FusewrightError, match=message):
        Generator.load(rewritten(path, path, contents={"generation.json": json.dumps(facts).encode()}))
