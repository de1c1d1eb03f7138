"""What `fusewright.compile` takes, and what it refuses."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from served_models import Decoder, Encoder, Pair, assert_same, sentences
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.capture.export.export import Request
from fusewright.capture.export.observed import later_calls


def compiled_kernels():
    stats = fusewright.stats()
    return stats["kernels_compiled"] + stats["cache_hits"]


def test_one_compile_serves_every_size():
    model = Encoder()
    program, before = fusewright.compile(model, sentences(3, 9), dynamic_shapes=Encoder.SHAPES), compiled_kernels()
    fewest = 1 if torch.__version__ >= (2, 13) else 2  # PyTorch 2.11 traces a batch of one in another way
    for shape in [(3, 9), (fewest, 77), (64, 2), (2, 128)]:
        inputs = sentences(*shape)
        assert_same(program(*inputs), model(*inputs))
    assert compiled_kernels() == before
    assert program.report.fallbacks == []
    for shape in [(0, 5), (1, 1), (5, 1)]:
        inputs = sentences(*shape)
        assert_same(program(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "fn",
    [lambda x: x[:2] * 2, lambda x: x[1:].sum(0), lambda x: x.t().reshape(-1) + 1, lambda x: x.squeeze(0) * 2],
    ids=["slice", "rest", "reshape", "squeeze"],
)
@pytest.mark.parametrize("is_exported", [False, True])
def test_shapes_that_tracing_takes_for_granted(fn, is_exported):
    class Wrapper(nn.Module):
        def forward(self, x):
            return fn(x)

    example, shapes = (torch.randn(5, 3),), ({0: Dim.AUTO},)
    if is_exported:
        program = fusewright.compile(torch.export.export(Wrapper(), example, dynamic_shapes=shapes))
    else:
        program = fusewright.compile(fn, example, dynamic_shapes=shapes)
    refused = []
    for rows in (7, 3, 2, 1, 0):
        x = torch.randn(rows, 3)
        try:
            torch.testing.assert_close(program(x), fn(x))
        except fusewright.FusewrightError as error:
            refused.append(rows)
            assert " x" in str(error)
    assert all(rows <= 2 for rows in refused)


def test_a_condition_that_divides_by_zero_does_not_hold(capfd):
    def last_third(x):
        return x.chunk(3)[-1] * 1

    def unless_empty(x):
        return x + 1 if 12 % x.shape[0] == 0 else x - 1

    example, empty, shapes = torch.randn(12, 6), torch.randn(0, 6), ({0: Dim.AUTO},)
    program = fusewright.compile(last_third, (example,), dynamic_shapes=shapes)
    for x in (example, example[:8], empty):
        assert torch.equal(program(x), last_third(x))
    with pytest.raises(fusewright.FusewrightError, match="size 0 of x"):
        fusewright.compile(unless_empty, (example,), dynamic_shapes=shapes)(empty)
    assert capfd.readouterr().err == ""


def test_running_a_model_to_check_its_state_puts_the_generator_of_cuda_back(monkeypatch):
    restored = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"state {device}")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.append((state, device)))
    request = Request(torch.sin, (x := torch.ones(2),), {}, None)
    assert len(later_calls._run(request, [((x,), {})] * 2, ())[0]) == 2
    assert restored == [("state 0", 0), ("state 1", 1)]


def test_weights_whose_names_differ_only_by_a_prefix():
    class Both(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.model = nn.Linear(3, 3)

        def forward(self, x):
            return self.model(super().forward(x))

    model, x = Both(), torch.randn(2, 3)
    for source in (torch.export.export(model, (x,)), model):
        torch.testing.assert_close(fusewright.compile(source, (x,))(x), model(x))


def test_derived_sizes_and_dynamic_integers():
    def fn(x, y, count):
        return x.view(-1, 2).sum(1)[:, None] * y.sum() + count, count + 1

    half = Dim("half", min=1, max=50)
    shapes = {"x": {0: 2 * half}, "y": {0: half + 3}, "count": Dim.DYNAMIC}
    program = fusewright.compile(fn, (torch.ones(8), torch.ones(7), 5), dynamic_shapes=shapes)
    for n in (1, 9):
        args = torch.randn(2 * n), torch.randn(n + 3), 3 + n
        torch.testing.assert_close(program(*args), fn(*args))
    with pytest.raises(fusewright.FusewrightError, match=r"size 0 of x must be 2\*"):
        program(torch.ones(7), torch.ones(6), 5)
    with pytest.raises(fusewright.FusewrightError, match="size 0 of y must be 7, to go with size 0 of x, but got 6"):
        program(torch.ones(8), torch.ones(6), 5)


@pytest.mark.parametrize("from_file", [False, True])
def test_the_guards_of_an_exported_program_hold(from_file):
    class Parity(nn.Module):
        def forward(self, x):
            return x["a"] + 1 if x["a"].shape[0] % 2 == 0 else x["a"] - 1

    exported = torch.export.export(Parity(), ({"a": torch.ones(4)},), dynamic_shapes=({"a": {0: Dim.AUTO}},))
    if from_file:
        torch.export.save(exported, file := io.BytesIO())
        exported = torch.export.load(io.BytesIO(file.getvalue()))
    program = fusewright.compile(exported)
    assert torch.equal(program({"a": torch.ones(6)}), torch.full((6,), 2.0))
    with pytest.raises(fusewright.FusewrightError, match=r"% 2.*= 5 \(size 0 of x\['a'\]\)"):
        program({"a": torch.ones(5)})


def test_nested_and_keyword_arguments_and_results():
    def fn(pair, options, *rest, scale, bias=None):
        total = pair.low * options["a"][0] + pair.high * options["b"] + rest[0]
        return OrderedDict(total=total * scale + bias, best=total.max(0), more=[None, 2.5, (total > 0,)])

    def call(f):
        torch.manual_seed(1)
        a, b, c, d, e, g = torch.randn(6, 4, 3)
        return f(Pair(a, b), {"b": d, "a": [c]}, e, bias=g, scale=2.0)

    x = torch.ones(4, 3)
    program = fusewright.compile(fn, (Pair(x, x), {"a": [x], "b": x}, x), {"scale": 2.0, "bias": x})
    found, expected = call(program), call(fn)
    assert (type(found), type(found["best"]), found["more"][:2]) == (OrderedDict, type(expected["best"]), [None, 2.5])
    torch.testing.assert_close(found, expected)


def test_methods_closures_builtins_and_compiled_modules():
    class Model(nn.Linear):
        def twice(self, x):
            return self(self(x))

    model, x = Model(4, 4), torch.randn(2, 4)
    for fn in (model.twice, lambda x: model(x) * model.bias, torch.relu, torch.compile(model, backend="eager")):
        torch.testing.assert_close(fusewright.compile(fn, (x,))(x), fn(x))


def test_weights_are_a_snapshot_and_results_are_the_callers_own():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.bias, self.weight.t()

    model, x = Model(4, 4), torch.randn(2, 4, requires_grad=True)
    program, expected = fusewright.compile(model, (x,)), copy.deepcopy(model)(x)
    with torch.no_grad():
        for each in (*model.parameters(), *program(x)):
            each.zero_()
    found = program(x)
    torch.testing.assert_close(found, expected)
    assert not any(each.requires_grad for each in found)


@pytest.mark.parametrize("form", ["module", "exported", "decomposed"])
def test_buffers_keep_their_state_and_clones_start_afresh(form):
    model, steps = Decoder(), torch.randn(4, 1, 8)
    source = model if form == "module" else torch.export.export(model, (steps[0],))
    program = fusewright.compile(source.run_decompositions() if form == "decomposed" else source, (steps[0],))
    assert model.position == 0
    found = [program(x) for x in steps[:2]]
    clone = program.clone()
    program.profile(steps[0])
    found += [program(x) for x in steps[2:]]
    with torch.no_grad():
        expected = [tuple(each.clone() for each in model(x)) for x in steps]
    assert_same(found, expected)
    assert_same([clone(x) for x in steps], expected)


def test_updated_arguments_are_written_back_even_when_they_overlap():
    def fn(x, y):
        x.mul_(2)
        return x + y

    program = fusewright.compile(fn, (torch.ones(3, 4), torch.ones(3, 4)))
    for split in (
        lambda t: (t[:3], t[3:]),
        lambda t: (t[::2], t[1::2]),
        lambda t: (t[:3], t[1:4]),
        lambda t: (t[:3],) * 2,
    ):
        ours, eagers = torch.arange(24.0).view(6, 4), torch.arange(24.0).view(6, 4)
        assert torch.equal(program(*split(ours)), fn(*split(eagers)))
        assert torch.equal(ours, eagers)
        assert ours._version > 0


def test_aten_calls_ignore_the_callers_autocast_and_gradients():
    def fn(x):
        return torch.linalg.vecdot(x, x).sort().values, x[1:], torch.linalg.matrix_exp(x @ x.T / 9), (x > 0).nonzero()

    x = torch.randn(4, 4, requires_grad=True)
    program = fusewright.compile(fn, (x,))
    with torch.autocast("cpu"):
        found = program(x)
    torch.testing.assert_close(found, fn(x))
    assert [each.grad_fn for each in found] == [None] * 4


def test_compiled_and_called_in_either_inference_mode():
    model, x = Decoder(), torch.randn(1, 8)
    with torch.inference_mode():
        program = fusewright.compile(model, (x.clone(),))
        first = program(x.clone())
    with torch.no_grad():
        assert_same(first[0], model(x)[0])
        assert_same(program(x), model(x))


def branches(x):
    return x + 1 if x.sum() > 0 else x


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.zeros(4))
        self.register_buffer("part", self.whole[:2])

    def forward(self, x):
        self.part.add_(1)
        return x + self.whole


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        (branches, None, r"test_capture.py:\d+.*torch.where or torch.cond.*torch.compile"),
        (lambda x: {"state": object()}, None, r"result\['state'\] is a object"),
        (lambda x: x + torch.ones(4), ({0: Dim("n")},), "does not allow the sizes in dynamic_shapes"),
        (lambda x: x, ({}, {}), "one entry per argument"),
        (lambda x: x.unfold(0, 1, 2).add_(1), None, "unfold"),
        (Aliased(), None, "updates part, which shares memory"),
    ],
    ids=["branch", "object", "static", "shapes", "unfold", "aliased"],
)
def test_what_cannot_be_captured_says_what_to_do(model, shapes, message):
    with pytest.raises(fusewright.FusewrightError, match=message):
        fusewright.compile(model, (torch.ones(4),), dynamic_shapes=shapes)


def test_misuse_of_compile():
    with pytest.raises(TypeError, match="not int"):
        fusewright.compile(3, ())
    with pytest.raises(TypeError, match="do not fit the model"):
        fusewright.compile(branches, ())
    with pytest.raises(ValueError, match="threads must be a positive integer"):
        fusewright.compile(torch.relu, (torch.ones(1),), threads=0)


def test_dynamic_shapes_as_a_collection():
    x, shapes = torch.randn(4, 3), torch.export.ShapesCollection()
    shapes[x] = {0: Dim("rows")}
    program = fusewright.compile(lambda parts: parts["x"] + 1, ({"x": x},), dynamic_shapes=shapes)
    assert_same(program({"x": x[:3]}), x[:3] + 1)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="tracing drops the check")
def test_ops_that_check_their_result(tmp_path):
    def solve(x):
        return torch.linalg.inv(torch.linalg.cholesky(x + 1)) * 2

    fusewright.compile(solve, torch.eye(3)).save(tmp_path / "solve.fw")
    program = fusewright.load(tmp_path / "solve.fw")
    with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
        program(-torch.eye(3))
    assert_same(program(torch.eye(3)), solve(torch.eye(3)))


def test_a_decomposed_program_whose_op_checks_its_result():
    class Solver(nn.Module):
        def forward(self, x):
            return torch.linalg.solve(x, x + 1)

    exported = torch.export.export(Solver(), (torch.eye(3),)).run_decompositions()
    program = fusewright.compile(exported)
    assert_same([program(x := torch.eye(3) * 2), exported.module()(x)], [Solver()(x)] * 2)


def test_a_constant_in_a_branch():
    def shift(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x + torch.tensor([1.0, 2.0]), (x,))

    program = fusewright.compile(shift, torch.ones(2))
    assert_same([program(torch.ones(2)), program(-torch.ones(2))], [torch.full((2,), 2.0), torch.tensor([0.0, 1.0])])


def test_an_updated_argument_is_returned_itself_whatever_its_strides():
    program, x = fusewright.compile(lambda x: x.add_(1), torch.zeros(2, 3)), torch.zeros(3, 2).T
    assert program(x) is x
    assert_same(x, torch.ones(2, 3))


def test_a_dynamic_integer_may_be_huge():
    x = torch.arange(2)
    program = fusewright.compile(lambda x, n: x + n, (x, 3), dynamic_shapes=(None, Dim.DYNAMIC))
    assert program(x, 2**62 + 5).tolist() == [2**62 + 5, 2**62 + 6]


PROMOTING = {
    "made": lambda i: i + torch.full((3,), 0.1),
    "divided": lambda i: i / 3,
    "by integers": lambda i: torch.true_divide(i, i - 9),
    "scaled": lambda i: 0.1 * i,
    "reflected": lambda i: (0.1 - i, 7 / i, 1.000001**i),
    "functions": lambda i: (i.sqrt(), i.sin(), torch.special.erfcx(i), i.logsumexp(0), torch.fft.fft(i)),
    "chosen": lambda i: (torch.where(i > 2**25, 0.1, 0.3), torch.where(i > 2**25, i, 0.3)),
    "compared": lambda i: i > 2**25 + 1.5,
    "sums": lambda i: (torch.trapezoid(i), torch.gradient(i), torch.isin(i, 2**25 + 1.0)),
    "clamped": lambda i: i.clamp(min=2**25 + 0.5),
    "complex": lambda i: i * 0.1j,
    "in a branch": lambda i: torch.cond(i.sum() > 0, lambda i: i / 3, lambda i: i / 7, (i,)),
}


@pytest.mark.parametrize(("captured", "loaded"), [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_a_graph_keeps_the_default_dtype_that_it_was_captured_with(captured, loaded, tmp_path):
    def fn(i):
        return {name: each(i) for name, each in PROMOTING.items()}

    i = torch.arange(3) + 2**25
    try:
        torch.set_default_dtype(captured)
        expected, program = fn(i), fusewright.compile(fn, i)
        program.save(path := tmp_path / "model.fw")
        torch.set_default_dtype(loaded)
        for each in (program, fusewright.load(path, recompile=True)):
            torch.testing.assert_close(each(i), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("is_exported", [False, True])
def test_an_autocast_round_compile_is_part_of_the_graph(is_exported, tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)), torch.randn(3, 8)
    source = torch.export.export(model, (x,)) if is_exported else model
    with torch.autocast("cpu"):
        program, expected = fusewright.compile(source, (x,)), model(x)
    program.save(path := tmp_path / "model.fw")
    for each in (program, fusewright.load(path, recompile=True)):
        torch.testing.assert_close(each(x), expected)
    assert expected.dtype == torch.bfloat16


def test_defaults_may_be_spelt_out_or_left_out():
    def fn(x, scale=2, shift=None, *, mode="plain"):
        return x * scale

    program, x = fusewright.compile(fn, (torch.ones(2), 2)), torch.randn(2)
    for found in (program(x), program(x, 2, None), program(x, mode="plain")):
        assert_same(found, x * 2)
    with pytest.raises(fusewright.FusewrightError, match="unknown one, mode"):
        program(x, 2, mode="other")
