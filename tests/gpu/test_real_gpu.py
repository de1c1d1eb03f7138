"""Whole programs and models whose tensors are on a real GPU, against eager."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conformance import architectures
from differences import describe
from gpu_checks import RUNS_EVERYTHING, Transformer, needs_gpu, needs_triton
from random_programs import compare as random_compare
from random_programs import generate, oracle
from random_programs.inputs import make_tensor
from random_programs.kinds import FAMILY, kind_of
from semantics.cases import CASES
from semantics.check import compare, observe
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fusewright

pytestmark = [needs_triton, *needs_gpu, pytest.mark.filterwarnings("ignore")]
DEVICE = "cuda"
compiled = partial(torch.compile, backend="fusewright", fullgraph=True)
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def convolutions_in_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def moved(tree, device):
    """The same views of copies of the same storages."""
    storages = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        twin = storages.setdefault(storage._cdata, whole.to(device, copy=True).untyped_storage())
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        view = torch.empty(0, dtype=tensor.dtype, device=device).set_(twin, *layout)
        return view.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, tree)


@pytest.mark.parametrize("name", CASES)
def test_semantics(name):
    """The oracle is eager on the CPU, since on a GPU eager asserts on a bad index and answers a division by zero."""

    def build():
        fn, calls = CASES[name]()
        return fn, moved(calls, DEVICE)

    def wrap(fn):
        run = torch.compile(fn, backend="fusewright")
        return lambda *args: on_gpu(run, *args)

    expected = observe(name, CASES[name], lambda fn: fn)
    compare(name, moved(observe(name, build, wrap), "cpu"), expected)


def on_gpu(function, *args, **kwargs):
    """Calls it so that the tensors it makes, the inputs of random programs too, are on the GPU."""

    def make(*arguments):
        with torch.device("cpu"):
            return moved(make_tensor(*arguments), DEVICE)

    with pytest.MonkeyPatch.context() as patch, torch.device(DEVICE):
        for module in (generate, oracle):
            patch.setattr(module, "make_tensor", make)
        return function(*args, **kwargs)


def _eager_runs_on_gpu(program):
    """Many ops take fewer dtypes there."""
    with contextlib.suppress(RuntimeError):
        return on_gpu(random_compare._calls, [program], program.function(), 0)


@pytest.mark.parametrize("family", range(400 if RUNS_EVERYTHING else 40))
def test_random_programs(family, monkeypatch):
    """By every route. Strides are left out, because eager's own differ between devices."""

    def calls(*arguments):
        found = on_gpu(calls_of, *arguments)
        return [oracle.Call(*moved((each.inputs, each.outputs, each.gradients), "cpu")) for each in found]

    graphs, calls_of = {}, random_compare._calls
    for seed in range(family * FAMILY, (family + 1) * FAMILY):
        if _eager_runs_on_gpu(program := generate.Program(seed, kind_of(seed))):
            program.runs = [run for run in program.runs if oracle.Oracle(program, run).refusal is None]
            graphs.setdefault(program.dynamic, []).append(program)
    monkeypatch.setattr(random_compare, "compiling_for", lambda target: contextlib.nullcontext())
    monkeypatch.setattr(random_compare, "compile_together", partial(on_gpu, random_compare.compile_together))
    monkeypatch.setattr(random_compare, "_calls", calls)
    failures = []
    for programs in graphs.values():
        for program, verdict in zip(programs, random_compare.judge(programs, through_dynamo=True), strict=True):
            if wrong := {place: each for place, each in verdict.failure.items() if not place.endswith("strides")}:
                failures.append(f"{describe(wrong)}\n{program}")
    assert graphs and not failures, "\n".join(failures)


def _architecture(name):
    model, make_inputs = architectures._OnlyTensors(architectures.build(name)), architectures.ARCHITECTURES[name][1]
    return model.to(DEVICE), [moved(make_inputs(*sizes), DEVICE) for sizes in ((2, 7), (5, 11))]


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
@torch.no_grad()
def test_an_architecture_at_two_sizes(name):
    model, calls = _architecture(name)
    run = torch.compile(model, backend="fusewright", dynamic=True)
    close([run(inputs) for inputs in calls], [model(inputs) for inputs in calls])


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "swin", "resnet", "wav2vec2"])
def test_an_architecture_served_and_trained(name):
    def gradients(run):
        loss = sum(each.sin().sum() for each in run(inputs))
        found = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)
        return torch.cat([each.flatten() for each in found])

    model, (inputs, _) = _architecture(name)
    program = fusewright.compile(model, (inputs,))
    with torch.no_grad():
        close([program(inputs), program(inputs)], [model(inputs)] * 2)
    expected = gradients(model)
    assert (gradients(torch.compile(model, backend="fusewright")) - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training(dtype):
    model, tokens = Transformer(width=64).to("cuda", dtype), torch.randint(50, (4, 32), device="cuda")

    def gradients(run, owner):
        loss = F.cross_entropy(run(tokens).flatten(0, 1).float(), tokens.flatten())
        return torch.cat([each.double().flatten() for each in torch.autograd.grad(loss, list(owner.parameters()))])

    exact = gradients(*[copy.deepcopy(model).double()] * 2)
    ours, eager = ((gradients(run, model) - exact).norm() for run in (compiled(model), model))
    assert ours <= 2 * eager + 1e-6 * exact.norm()


def test_a_checkpoint_repeats_its_dropout():
    x = torch.ones(64, 64, device="cuda", requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x) * 3, x, use_reentrant=False))(x)
    assert y.unique().tolist() == [0, 6] and torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_graph_of_cpu_and_gpu_tensors():
    def fn(x, y):
        scale = (x.sin() @ x).softmax(-1)
        return (y.cos() @ y + scale.to(y.device)).tanh().cpu() * x, y * scale.sum()

    args = torch.randn(8, 8), torch.randn(8, 8, device="cuda")
    close(compiled(fn)(*args), fn(*args))


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("the GPU has less than 8 GiB free")
    x = torch.zeros(2**31 + 4096, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    y, largest = compiled(lambda x: (x + 1, x.amax()))(x)
    assert y[-2:].tolist() == [1, 8] and largest == 7
