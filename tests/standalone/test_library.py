"""Built libraries against eager and against their Programs, through the Python module."""

import math
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from built import arrays, assert_close, built, compile_c, module_in, run_example
from served_models import Decoder, Encoder, sentences
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """By way of an archive and the command."""
    torch.manual_seed(0)
    model, folder = Encoder().eval(), tmp_path_factory.mktemp("encoder")
    program = fusewright.compile(model, sentences(3, 9), dynamic_shapes=Encoder.SHAPES)
    program.save(folder / "my-encoder.fw")
    done = CliRunner().invoke(app, ["build", str(folder / "my-encoder.fw"), "-o", str(folder / "out")])
    assert done.exit_code == 0 and "libmy_encoder.so" in done.output, done.output
    return model, program, folder / "out", module_in(folder / "out", "my_encoder")


def test_the_files_are_named_after_the_archive_and_the_header_describes_the_model(encoder):
    folder = encoder[2]
    assert {each.name for each in folder.iterdir()} == {
        *("libmy_encoder.so", "my_encoder.h", "my_encoder.weights", "my_encoder.py", "example.c")
    }
    header = (folder / "my_encoder.h").read_text()
    assert "tokens: int64[batch, length]" in header and "result.hidden: float32[batch, length, 50]" in header
    assert "batch is from 0 to 64" in header


@pytest.mark.parametrize("sizes", [(3, 9), (1, 1), (2, 1), (1, 128), (64, 37), (0, 5)])
def test_every_size_gives_eagers_results_nested_as_they_are(encoder, sizes):
    tokens, mask = sentences(*sizes)
    got, wanted = encoder[3].load()(tokens.numpy(), mask=mask.numpy()), encoder[0](tokens, mask)
    assert_close([got.hidden, *got["extremes"]], [wanted.hidden, *wanted.extremes], atol=1e-4, rtol=1e-4)
    assert got.note is None and got[1].high is got.extremes[1]


def test_any_layout_of_an_argument_will_do(encoder):
    model, (tokens, mask) = encoder[3].load(), arrays(sentences(4, 6))
    misaligned = np.frombuffer(b"\0" + tokens.tobytes(), np.int64, offset=1).reshape(4, 6)
    same = [np.asfortranarray(tokens), tokens[::-1].copy()[::-1], tokens.repeat(2, 1)[:, ::2], tokens.astype(">i8")]
    for each in [*same, misaligned]:
        assert np.array_equal(model(each, mask).hidden, model(tokens, mask).hidden)


TOKENS, MASK = sentences(3, 9)
BAD_CALLS = {
    "too few": (TOKENS,),
    "too many": (TOKENS, MASK, MASK),
    "dtype": (TOKENS.float(), MASK),
    "rank": (TOKENS[0], MASK),
    "out of range": sentences(65, 2),
    "sizes that disagree": (TOKENS, MASK[:, :8]),
    "index": (TOKENS + 50, MASK),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_gets_the_programs_own_message_and_does_no_harm(encoder, call):
    _, program, _, module = encoder
    model = module.load()
    with pytest.raises(fusewright.FusewrightError) as wanted:
        program(*call)
    with pytest.raises(module.Error) as got:
        model(*arrays(call))
    assert (str(got.value), type(got.value).__name__) == (str(wanted.value), type(wanted.value).__name__)
    assert_close(model(*arrays((TOKENS, MASK))).hidden, program(TOKENS, MASK).hidden)


def test_results_go_into_the_callers_arrays_in_any_layout(encoder):
    model, call = encoder[3].load(), arrays((TOKENS, MASK))
    wanted = model(*call)
    for order in "CF":
        outputs = [np.zeros(shape, np.float32, order=order) for shape in [(3, 9, 50), (3, 9), (3, 9)]]
        assert model.run_into(outputs, *call) is outputs
        assert all(map(np.array_equal, outputs, [wanted.hidden, *wanted.extremes]))
    both = np.zeros((3, 9, 2), np.float32)
    for halves in (np.hsplit(both.reshape(3, 18), 2), [both[..., 0], both[::-1, :, 1]]):
        model.run_into([outputs[0], *halves], *call)
        assert all(map(np.array_equal, halves, wanted.extremes))
    for wrong, message in [
        ([outputs[0], both.reshape(3, 18)[:, :9], both.reshape(3, 18)[:, 8:17]], "must not share memory"),
        ([outputs[0][:2], *outputs[1:]], r"result.hidden must have shape \[3, 9, 50\], but got \[2, 9, 50\]"),
        (
            [outputs[0], outputs[1], outputs[1]],
            "low is written to, so it must not share memory with result.extremes.high",
        ),
        (outputs[:2], "has 3 results, but got room for 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.run_into(wrong, *call)


def test_more_threads_than_cores_give_the_same_bytes(encoder):
    calls = [arrays(sentences(*sizes)) for sizes in ((2, 9), (3, 40), (16, 100))]
    wanted = [encoder[3].load(threads=1)(*each).hidden for each in calls]
    for threads in (3, 7, 16):
        model = encoder[3].load(threads=threads)
        for call, expected in [*zip(calls, wanted, strict=True)] * 5:
            assert np.array_equal(model(*call).hidden, expected)


def test_threads_share_a_model_and_its_results_outlive_it(encoder):
    model, calls = encoder[3].load(threads=2), [arrays(sentences(8 + at, 100 - at)) for at in range(6)]
    wanted = [encoder[3].load(threads=1)(*each).hidden for each in calls]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda each: model(*each).hidden, calls * 10))
    model.close()
    assert all(map(np.array_equal, got, wanted * 10))
    with pytest.raises(RuntimeError, match="closed"):
        model(*calls[0])


SERVER = """
import _ctypes, ctypes, os, shutil, sys, time
import numpy as np
import my_encoder

def threads():
    return len(os.listdir("/proc/self/task"))

call, before = (np.ones((64, 128), np.int64), np.ones((64, 128), bool)), threads()
alone = my_encoder.load(threads=1)
wanted = alone(*call).hidden
assert threads() == before
model = my_encoder.load(threads=3)
assert np.array_equal(model(*call).hidden, wanted) and threads() == before + 2

def is_asleep(task):
    return open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0] == "S"

while not all(is_asleep(task) for task in os.listdir("/proc/self/task") if int(task) != os.getpid()):
    time.sleep(0.01)
if (child := os.fork()) == 0:
    os._exit(not (np.array_equal(model(*call).hidden, wanted) and threads() == 3))
assert os.waitpid(child, 0)[1] == 0
model.close(), alone.close()
while threads() > before:
    time.sleep(0.01)
_ctypes.dlclose(ctypes.CDLL(shutil.copy("libmy_encoder.so", "./copy.so"))._handle)
if (child := os.fork()) == 0:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert not {"torch", "llvmlite", "fusewright"} & set(sys.modules)
"""


def test_the_pool_keeps_its_limit_sleeps_survives_a_fork_and_ends_all_without_pytorch(encoder, tmp_path):
    moved = shutil.copytree(encoder[2], tmp_path / "somewhere else é")
    subprocess.run([sys.executable, "-c", SERVER], cwd=moved, check=True, timeout=60)


def test_the_example_builds_with_cc_and_writes_the_results(encoder, tmp_path):
    folder = shutil.copytree(encoder[2], tmp_path / "out")
    example, wanted = compile_c(folder, libraries=["my_encoder"]), encoder[1](TOKENS, MASK)
    done, results = run_example(example, [np.asfortranarray(TOKENS.numpy()), MASK])
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert_close(results, [wanted.hidden, *wanted.extremes])
    done, results = run_example(example, [TOKENS.int(), MASK])
    assert (done.returncode, done.stderr, results) == (1, "tokens must be torch.int64, but got torch.int32\n", [])


def test_each_open_model_has_state_of_its_own_which_can_be_reset(tmp_path):
    eager, steps = Decoder(), torch.randn(4, 1, 8)
    module = built(fusewright.compile(eager, steps[0]), tmp_path, "runtime")  # as one of our own headers is called
    first, second, wanted = module.load(), module.load(), [tuple(each.clone() for each in eager(x)) for x in steps]
    with pytest.raises(ValueError, match="must have shape"):
        first.run_into([np.zeros((1, 8), np.float32), np.zeros((3, 8), np.float32)], steps[0].numpy())
    assert_close([first(x.numpy()) for x in steps], wanted)
    assert_close(second(steps[0].numpy()), wanted[0])
    first.reset()
    assert_close(first(steps[0].numpy()), wanted[0])


def odd_signature(pair, count, scale, *, total):
    x, half = pair["x"], pair["half"]
    total += x.sum() * scale
    return {"rows": x[: x.shape[0] // 2].T, "same": half, "sizes": [x.shape[0] * count, 2.5, None], "picked": x[count]}


def test_integers_fixed_values_derived_sizes_views_bfloat16_and_updated_arguments(tmp_path):
    def call(rows, count):
        pair = {"x": torch.randn(rows, 3), "half": torch.randn(2).bfloat16()}
        return (pair, count, 3.0), {"total": torch.ones(4, 2)[:, 1]}

    shapes = {"pair": {"x": {0: 2 * Dim("n", min=2, max=40) + 1}, "half": None}, "count": Dim.DYNAMIC}
    program = fusewright.compile(odd_signature, *call(9, 2), shapes | {"scale": None, "total": None})
    model, ((pair, count, scale), named) = built(program, tmp_path).load(), call(13, 5)
    own, total = arrays({"x": pair["x"], "half": pair["half"].float()}), np.ones((4, 2), np.float32)[:, 1]
    got, wanted = model(own, count, scale, total=total), odd_signature(pair, count, scale, **named)
    assert_close([got, total], [wanted | {"same": wanted["same"].float()}, named["total"]])
    assert_close(model(own["x"], own["half"], 4, total)["picked"], pair["x"][4])
    for rows, count in [(12, 2), (83, 2), (5, 7)]:
        args, named = call(rows, count)
        with pytest.raises(fusewright.FusewrightError) as refusal:
            program(*args, **named)
        with pytest.raises(ValueError) as got:
            model(args[0]["x"].numpy(), own["half"], count, total)
        assert str(got.value) == str(refusal.value)
    with pytest.raises(ValueError, match=r"scale must be 3\.0, which was fixed"):
        model(own, 2, 4.0, total=total)
    with pytest.raises(ValueError, match=r"total is written to, so it must not share memory with pair\['x'\]"):
        model(own, 2, total=own["x"][:4, 0])


def test_sizes_are_served_and_refused_as_by_the_program(tmp_path):
    def fn(x):
        assert torch.sym_int(x.shape[1] * 0.3) < 3
        return x * x.squeeze(0).shape[0] if x.shape[0] else (x, x)

    program = fusewright.compile(fn, (torch.randn(5, 3),), dynamic_shapes=({0: Dim("batch"), 1: Dim.AUTO},))
    model = built(program, tmp_path).load()
    for x in (torch.randn(2, 9), torch.randn(1, 3)):
        assert_close(model(x.numpy()), fn(x))
    for x in (torch.randn(0, 3), torch.randn(2, 10)):
        with pytest.raises(fusewright.FusewrightError, match="but got") as refusal:
            program(x)
        with pytest.raises(ValueError) as got:
            model(x.numpy())
        assert str(got.value) == str(refusal.value)


def test_strides_and_orders_that_the_model_can_tell_are_refused(tmp_path):
    def fn(x, parts):
        return x.stride(0) * x.sum() + torch.cat(list(parts.values()))

    x, parts = torch.randn(3, 3), {"a": torch.randn(1), "b": torch.randn(3)}
    model, arrays = built(fusewright.compile(fn, (x, parts)), tmp_path).load(), {k: v.numpy() for k, v in parts.items()}
    assert_close(model(x.numpy(), arrays), fn(x, parts))
    with pytest.raises(ValueError, match="x must be laid out as its example"):
        model(x.numpy().T, arrays)
    with pytest.raises(ValueError, match="iterates over parts"):
        model(x.numpy(), dict(reversed(arrays.items())))


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, bidirectional=True)

    def forward(self, x, limit):
        _, doubled = torch.while_loop(
            lambda at, _: at != limit, lambda at, y: (at + 1, y * 1.5), (limit * 0, x.clone())
        )
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (doubled,))
        return self.lstm(chosen)[0], x.flatten().topk(2).values // limit, (limit * 7) // limit, torch.rand(1000)


def test_loops_branches_and_random_numbers_run_and_an_endless_loop_can_be_interrupted(tmp_path):
    eager, x, limit = Looping().eval(), torch.randn(7, 2, 4), torch.tensor(3)
    model = built(
        fusewright.compile(eager, (x, limit), dynamic_shapes=({0: Dim("time", min=1)}, None)), tmp_path
    ).load()
    draws = []
    for x in (torch.rand(11, 2, 4), -torch.rand(1, 2, 4)):
        *got, drawn = model(*arrays((x, limit)))
        assert_close(got, list(eager(x, limit)[:3]))
        draws.append(drawn)
    assert abs(np.mean(draws) - 0.5) < 0.05 and abs(np.corrcoef(draws)[0, 1]) < 0.2
    with pytest.raises(ZeroDivisionError, match=r"integer division by zero in .*test_library\.py"):
        model(x.numpy(), 0)
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(model, x.numpy(), -1)
        while not endless.done():
            time.sleep(0.01)
            model.interrupt()
    assert "interrupted" in str(endless.exception())


needs_sized_slices = pytest.mark.skipif(
    torch.__version__ < (2, 13), reason="tracing leaves the size of such a slice unknown, so the build is refused"
)


def test_a_dimension_that_only_odd_sizes_leave_empty_does_not_stop_the_build(tmp_path):
    def blocks(x, y):
        return x.flatten()[: x.numel() // y.shape[0]].amax(0), x[: x.shape[0] // y.shape[0]] @ y.T

    shapes = ({0: Dim.AUTO}, {0: Dim.AUTO})
    model = built(
        fusewright.compile(blocks, (torch.randn(9, 4), torch.randn(3, 4)), dynamic_shapes=shapes), tmp_path
    ).load()
    for rows, others in [(9, 3), (20, 2), (13, 5)]:
        call = torch.randn(rows, 4), torch.randn(others, 4)
        assert_close(model(*arrays(call)), blocks(*call))
    with pytest.raises(ValueError, match=r"sizes"):
        model(*arrays((torch.randn(3, 4), torch.randn(5, 4))))


def on_numbers(x, count, labels):
    rows, side = x.shape[0], torch.sym_int(x.shape[0] ** 0.5)
    padded = F.pad(x, (0, 0, 0, math.ceil(rows / 8) * 8 - rows))
    resized = F.interpolate(x[None, None], scale_factor=(1.5, 0.5), mode="bilinear")
    picked = x[:, :count], x[labels[0]], F.one_hot(labels, 5)
    return padded, resized, x * (1 / (rows - 3)) + rows**-0.3, torch.arange(side), *picked, torch.sym_sqrt(rows)


@needs_sized_slices
def test_what_python_computes_from_sizes_and_asserts_is_built_too(tmp_path):
    labels, shapes = torch.tensor([4, 0]), ({0: Dim.AUTO}, Dim.DYNAMIC, None)
    program = fusewright.compile(on_numbers, (torch.randn(10, 6), 3, labels), dynamic_shapes=shapes)
    model = built(program, tmp_path).load()
    for rows, count in [(10, 3), (25, 6), (49, 2), (23, 4)]:
        call = torch.randn(rows, 6), count, labels
        *got, root = model(*arrays(call))
        assert_close((*got, float(root)), on_numbers(*call))
    with pytest.raises(ValueError, match="Class values must be smaller than num_classes"):
        model(*arrays((*call[:2], labels + 1)))
    with pytest.raises(ZeroDivisionError):
        model(*arrays((torch.randn(3, 6), 3, labels // 2)))


def test_every_op_that_needs_pytorch_is_listed_with_its_line_and_no_file_is_touched(tmp_path):
    def needs_aten(x):
        y = torch.linalg.pinv(x)
        return torch.special.bessel_j0(y)

    (tmp_path / "model.h").write_text("an earlier build")
    with pytest.raises(fusewright.FusewrightError) as refusal:
        fusewright.compile(needs_aten, torch.randn(3, 3)).build(tmp_path)
    first = needs_aten.__code__.co_firstlineno
    assert f"pinv.atol_rtol_tensor at {__file__}:{first + 1}" in str(refusal.value)
    assert f"bessel_j0.default at {__file__}:{first + 2}" in str(refusal.value)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["an earlier build"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-model"}, "name must be a letter"),
        ({"name": "m"}, "taken by the system.* --name"),
        ({"target": "linux-riscv64"}, "known ones are linux-x86_64, linux-aarch64"),
        ({"out": __file__}, "it is a file"),
    ],
)
def test_a_bad_name_target_or_folder_is_refused(encoder, tmp_path, options, message):
    with pytest.raises(fusewright.FusewrightError, match=message):
        encoder[1].build(**{"out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_without_the_linker_the_error_says_what_to_install(encoder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(fusewright.FusewrightError, match="pip install ziglang"):
        encoder[1].build(tmp_path)
