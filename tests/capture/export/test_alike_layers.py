"""Layers that are alike are traced and lowered once, and the graph and the code are those of doing them all."""

import contextlib
import copy
import gc
import random
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fusewright
from fusewright import pipeline
from fusewright.capture.export import functionalise
from fusewright.capture.export.layers import cuts
from fusewright.capture.export.layers.keys import SYMBOLIC, call_key, expression_of, value_key
from fusewright.host.ir import Launch
from fusewright.ir.alike import OnceForAlike
from fusewright.ir.printer import Printer
from fusewright.ir.program import leaves
from fusewright.support.collector import collecting_rarely
from fusewright.support.torch_private import storage_of
from fusewright.support.trace import Trace

WIDTH = 8


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(cuts, "SHORTEST_PIECE", 2)
    monkeypatch.setattr(cuts, "LEAST_CALLS_SAVED", 2)


@dataclass
class Record:
    graphs: list = field(default_factory=list)
    kernels: list = field(default_factory=list)
    stages: list = field(default_factory=list)
    calls_traced: int = 0
    work_done: int = 0  # rules run, kernels built and launches worked out
    stamped: int = 0


def described(functional, inputs):
    """All that later stages read of a graph. A size is its formula, however the graph computes it."""
    module, written = functional
    numbers = {}
    storages = {}
    lines = []

    def operand(node):
        example = node.meta.get("val")
        return str(expression_of(example)) if isinstance(example, SYMBOLIC) else numbers[node]

    for node in module.graph.nodes:
        if not isinstance(example := node.meta.get("val"), SYMBOLIC):
            numbers[node] = len(numbers)
            tensors = [each for each in leaves(example) if isinstance(each, torch.Tensor) and node.op != "output"]
            memory = [storages.setdefault(storage_of(each), len(storages)) for each in tensors]
            call = call_key(node, operand) if node.op in ("call_function", "output") else node.op
            if node.target is torch.ops.aten.t.default:  # a view taken again after a write has its reader's line
                call = call[:-1]
            lines.append(str((call, [*map(value_key, tensors)], memory)))
    envs = {each.fake_mode.shape_env for each in inputs if isinstance(each, torch.Tensor)}
    return [*lines, written, {str(guard.expr) for env in envs for guard in env.guards}]


def _costs(launch):
    return launch.kernel.work, launch.cost.effort, launch.cost.flops, *launch.cost.traffic


@contextlib.contextmanager
def recording(*, cut=cuts.pieces_of, copies=True):
    record = Record()
    trace = functionalise._trace
    stamp = functionalise.stamp
    compile_lowered = pipeline.compile_lowered
    result = OnceForAlike.result
    stamping_now = []

    def traced(module, inputs, mode):
        record.calls_traced += len(module.graph.nodes) - len(inputs) - 1
        functional = trace(module, inputs, mode)
        if not stamping_now:
            record.graphs.append(described(functional, inputs))
        return functional

    def stamped(module, pieces, inputs, tracer):
        stamping_now.append(True)
        try:
            functional = stamp(module, pieces, inputs, tracer)
        finally:
            stamping_now.pop()
        functional[0].graph.lint()
        record.stamped += 1
        record.graphs.append(described(functional, inputs))
        return functional

    def compiled(*args, **kwargs):
        compilation = compile_lowered(*args, **kwargs)
        launches = [each for each in compilation.host.instructions if isinstance(each, Launch)]
        record.kernels += [(each.text, each.origins) for each in compilation.kernels]
        record.kernels += [(each.kernel.name, each.origins, Printer().indices(_costs(each))) for each in launches]
        return compilation

    def once(self, given, work, **naming):
        def counted():
            record.work_done += 1
            return work()

        return result(self, given, counted, **naming) if copies else counted()

    def dumped(self, file, channel, text):
        if file.endswith(".txt"):
            record.stages.append(text())

    with (
        mock.patch.multiple(functionalise, _trace=traced, stamp=stamped, pieces_of=cut),
        mock.patch.object(pipeline, "compile_lowered", compiled),
        mock.patch.object(OnceForAlike, "result", once),
        mock.patch.object(Trace, "record", dumped),
    ):
        yield record


def compared(model, args, dynamic_shapes=None, *, cut=cuts.pieces_of):
    """Compiles both ways, checks that they agree with each other and with eager, and gives the two records."""
    with recording(cut=lambda module, inputs: [], copies=False) as whole:
        fusewright.compile(model, copy.deepcopy(args), dynamic_shapes=dynamic_shapes)
    with recording(cut=cut) as in_pieces:
        program = fusewright.compile(model, copy.deepcopy(args), dynamic_shapes=dynamic_shapes)
    assert whole.graphs
    for ours, theirs in zip(in_pieces.graphs, whole.graphs, strict=True):
        assert ours == theirs
    assert in_pieces.kernels == whole.kernels
    ours, eagers = copy.deepcopy(args), copy.deepcopy(args)
    for _ in range(2):  # the second call sees what the first has updated
        with torch.no_grad():
            torch.testing.assert_close(program(*ours), model(*eagers), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-4)
    return in_pieces, whole


def _updated_through_view(layer, x, cache):
    y = x + layer.bias
    y[:, :2].mul_(layer.scale)
    return y


def _cached(layer, x, cache):
    cache[: x.shape[0]] += x
    return x + cache.mean(0)


def _counted(layer, x, cache):
    layer.count.add_(1)
    return x / layer.count


OPS = (
    lambda layer, x, cache: F.linear(x, layer.weight, layer.bias).tanh(),
    lambda layer, x, cache: x @ layer.weight.t() - layer.other.sum(0),
    lambda layer, x, cache: x * layer.scale + layer.bias.to(x.dtype),
    lambda layer, x, cache: F.layer_norm(x, (WIDTH,)) + x,
    lambda layer, x, cache: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda layer, x, cache: x.reshape(x.shape[0], 2, -1).transpose(1, 2).reshape(-1, WIDTH),
    lambda layer, x, cache: (x + 1).t().contiguous().t(),
    lambda layer, x, cache: torch.cat([x, x.sin()], 1)[:, 3 : 3 + WIDTH],
    lambda layer, x, cache: (x - layer.bias).relu_(),
    lambda layer, x, cache: (x @ x.t()).softmax(-1) @ x,
    lambda layer, x, cache: x + torch.arange(x.shape[0])[:, None] / 8,
    lambda layer, x, cache: torch.copysign(x, torch.full_like(x, layer.zero)),
    _updated_through_view,
    _cached,
    _counted,
)


class Layer(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops
        self.scale = 0.5
        self.zero = 0.0
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.other = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.bias = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("count", torch.ones(()))

    def forward(self, x, cache):
        for op in self.ops:
            x = op(self, x, cache)
        return x


class Stack(nn.Module):
    def __init__(self, ops, depth=6):
        super().__init__()
        self.layers = nn.ModuleList(Layer(ops) for _ in range(depth))
        self.returned = [depth - 1]
        self.cache_of = list(range(depth))

    def forward(self, x, caches):
        states = []
        for layer, at in zip(self.layers, self.cache_of, strict=True):
            x = layer(x, caches[at])
            states.append(x)
        return [states[at] for at in self.returned]

    def example(self):
        return torch.randn(3, WIDTH), [torch.randn(6, WIDTH) for _ in self.layers]


# Each makes the fourth layer differ from the others in one way.
DIFFERENCES = {
    "none": lambda model, layer: None,
    "scalar": lambda model, layer: setattr(layer, "scale", 0.25),
    "sign of zero": lambda model, layer: setattr(layer, "zero", -0.0),
    "stride": lambda model, layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach().t())),
    "dtype": lambda model, layer: setattr(layer, "bias", nn.Parameter(layer.bias.detach().half())),
    "alias": lambda model, layer: setattr(layer, "other", layer.weight),
    "tied": lambda model, layer: setattr(layer, "weight", model.layers[0].weight),
    "returned": lambda model, layer: model.returned.append(3),
    "shared cache": lambda model, layer: model.cache_of.__setitem__(3, 1),
    "shared state": lambda model, layer: setattr(layer, "count", model.layers[0].count),
}
SENSITIVE = (OPS[1], OPS[2], OPS[11], _cached, _counted)


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_layer_that_is_nearly_alike_keeps_its_difference(difference):
    torch.manual_seed(0)
    model = Stack(SENSITIVE, depth=8)
    DIFFERENCES[difference](model, model.layers[3])
    in_pieces, whole = compared(model, model.example())
    assert in_pieces.calls_traced < whole.calls_traced


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model = Stack(chance.sample(OPS, chance.randint(2, 4)), depth=8)
    difference = chance.choice([name for name in DIFFERENCES if name != "dtype"])
    DIFFERENCES[difference](model, model.layers[3])
    sizes = ({0: Dim("rows", min=2, max=5)}, [None] * 8) if seed % 2 else None
    in_pieces, _ = compared(model, model.example(), sizes)
    assert in_pieces.stamped


@pytest.mark.parametrize("seed", range(12))
def test_any_cuts_give_the_whole_graph(seed):
    """Where a cut divides what belongs together, as a view and a write into it, stamping must notice by itself."""
    chance = random.Random(seed)
    torch.manual_seed(seed)

    def anywhere(module, inputs):
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        length = chance.randint(2, 9)
        return [calls[start : start + length] for start in range(0, len(calls), length)]

    model = Stack([*chance.sample(OPS, 2), chance.choice(OPS[-3:] + OPS[8:9])], depth=3)
    compared(model, model.example(), cut=anywhere)


def test_the_work_does_not_grow_with_the_layers():
    def calls_traced(depth):
        model = Stack(OPS, depth)
        with recording() as record:
            fusewright.compile(model, model.example())
        return record.calls_traced

    assert calls_traced(8) == calls_traced(4)


def test_two_kinds_of_layer_that_alternate():
    """No call is alone in a pair of layers, so the distance between equal calls is never the period."""

    def calls_traced(pairs):
        def model(x):
            for number in range(2 * pairs):
                x = x.sin().cos()
                for _ in range(2 * (number % 2)):
                    x = x.neg()
            return x

        return compared(model, (torch.randn(4),))[0].calls_traced

    assert calls_traced(6) == calls_traced(3)


def test_operands_that_share_memory_are_not_those_that_do_not():
    def model(x):
        pairs = [(x * 2, x * 3), (y := x * 4, y.view(y.shape)), (x * 5, x * 6), (z := x * 7, z.view(z.shape))]
        results = []
        for first, second in pairs:
            results.append(first.t() + second.t())
        return results

    in_pieces, _ = compared(model, (torch.randn(4, 4),))
    assert in_pieces.stamped


def test_equal_layers_on_different_lines_keep_their_lines():
    def model(x):
        for _ in range(4):
            x = x.sin().cos() * 2
        for _ in range(4):
            x = x.sin().cos() * 2
        return x

    in_pieces, whole = compared(model, (torch.randn(4),))
    assert in_pieces.calls_traced <= whole.calls_traced / 2


def test_each_layer_draws_its_own_random_numbers():
    def model(x):
        return [x + torch.rand_like(x) * 2 for _ in range(4)]

    with recording() as record:
        results = fusewright.compile(model, (torch.zeros(64),))(torch.zeros(64))
    assert record.stamped
    assert len({tuple(each.tolist()) for each in results}) == 4


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x + x[x > 0].sum(),
        lambda x: torch.linalg.inv(x + 5 * torch.eye(4)) * 2,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1,
        lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0]) / torch.tensor(3.0),
        lambda x: torch.autocast("cpu", enabled=False)(torch.mm)(x, x).tanh() + 1,
    ],
    ids=["size from data", "effect", "branch", "constants", "mode"],
)
def test_layers_with_more_than_plain_ops(layer):
    def model(x):
        for _ in range(4):
            x = layer(x)
        return x

    torch.manual_seed(0)
    x = torch.randn(4, 4)
    torch.testing.assert_close(fusewright.compile(model, (x,))(x), model(x))


def test_an_assertion_in_each_layer_still_fails():
    def model(x):
        for _ in range(4):
            x = x - 1
            torch._assert_async((x > 0).all(), "used up")
        return x

    with recording() as record:
        program = fusewright.compile(model, (torch.full((2,), 9.0),))
    assert record.stamped
    with pytest.raises(RuntimeError, match="used up"):
        program(torch.full((2,), 3.5))


def _small(name, **config):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **config)).eval()


_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}


def test_a_transformer_with_dynamic_sizes():
    bert = _small("bert", vocab_size=50, **_TRANSFORMER)
    sizes = ({0: Dim("rows", min=2, max=8), 1: Dim("tokens", min=2, max=32)},)
    in_pieces, whole = compared(lambda ids: bert(ids).last_hidden_state, (torch.randint(50, (2, 5)),), sizes)
    assert in_pieces.calls_traced < whole.calls_traced * 0.7


def test_a_residual_network_that_updates_in_place():
    resnet = _small("resnet", embedding_size=4, hidden_sizes=[4, 8], depths=[4, 5], layer_type="basic")
    in_pieces, whole = compared(lambda image: resnet(image).pooler_output, (torch.randn(1, 3, 16, 16),))
    assert in_pieces.calls_traced < whole.calls_traced * 0.7


def lowered_both_ways(model, args, **options):
    """Checks that copying changes nothing that any stage prints, not even a name, and gives the two records."""
    with recording(copies=False) as plain:
        fusewright.compile(model, copy.deepcopy(args), **options)
    with recording() as copying:
        fusewright.compile(model, copy.deepcopy(args), **options)
    assert plain.stages
    assert copying.stages == plain.stages
    assert copying.kernels == plain.kernels
    return copying, plain


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_layer_that_is_nearly_alike_is_lowered_as_if_alone(difference):
    torch.manual_seed(0)
    model = Stack((*SENSITIVE, OPS[3], OPS[9]), depth=6)
    DIFFERENCES[difference](model, model.layers[3])
    sizes = ({0: Dim("rows", min=2, max=5)}, [None] * 6)
    copying, plain = lowered_both_ways(model, model.example(), dynamic_shapes=sizes)
    assert copying.work_done < plain.work_done * 0.7


def test_lowering_does_not_grow_with_the_layers():
    def work_done(depth):
        model = Stack(OPS[:4] + OPS[9:10], depth)
        with recording() as record:
            fusewright.compile(model, model.example())
        return record.work_done

    assert work_done(8) == work_done(4)


@pytest.mark.parametrize("quantize", ["int8", "int4", "bfloat16"])
def test_each_layer_multiplies_by_its_own_quantised_weight(quantize):
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(5) for each in (nn.Linear(128, 128), nn.GELU()))).eval()
    copying, plain = lowered_both_ways(model, (torch.randn(20, 128),), quantize=quantize)
    assert copying.work_done < plain.work_done


def test_each_layer_looks_up_its_own_indices():
    def model(x, orders):
        for order in orders:
            x = x[order].sin().index_add(0, order, x)
        return x

    torch.manual_seed(0)
    compared(model, (torch.randn(5, 4), [torch.randint(5, (5,)) for _ in range(4)]))


def test_a_layer_that_reads_the_one_before_in_another_order():
    """Both have the same loop variables, which inlining must not confuse."""

    def model(x):
        for _ in range(5):
            x = x.t().contiguous() * 2 - x
        return x

    compared(model, (torch.randn(6, 6),))


def test_the_collector_gets_its_thresholds_back():
    usual = gc.get_threshold()
    with pytest.raises(KeyError), collecting_rarely():
        with collecting_rarely():
            pass
        assert gc.get_threshold()[0] > usual[0]
        raise KeyError
    assert gc.get_threshold() == usual
