import gc

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS
from torch import nn

import fusewright

WIDTH, HIDDEN = 64, 128
BLOCK_BYTES = 3 * WIDTH * HIDDEN * 4


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def frozen(module, **options):
    return torch.compile(module, backend="fusewright", options={"freeze": True, **options})


def packed_bytes():
    gc.collect()
    return fusewright.stats()["packed_weight_bytes"]


def agrees(compiled, module, x, **tolerance):
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), module(x), **tolerance)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_instances_share_kernels_whatever_their_storage_type(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    blocks = [Block(1100, 70).to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    for rows in (1, 5, 2, 50):
        for number, block in enumerate(blocks):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                agrees(frozen(block), block, torch.randn(rows, 1100))


def test_per_block_compile():
    model, x = nn.Sequential(*(Block() for _ in range(4))), torch.randn(9, WIDTH)
    with torch.no_grad():
        want = model(x)
        for block in model:
            block.compile(backend="fusewright", options={"freeze": True})
        torch.testing.assert_close(model(x), want)


@pytest.mark.parametrize(
    ("dtype", "narrow", "share"), [(torch.bfloat16, True, 0.5), (torch.bfloat16, False, 1), (torch.float32, True, 1)]
)
def test_weights_are_packed_once_and_go_with_their_module(dtype, narrow, share):
    before, block = packed_bytes(), Block().to(dtype).float()
    compiled = frozen(block, narrow_weights=narrow)
    for rows in (1, 30, 7):  # three graphs
        agrees(compiled, block, torch.randn(rows, WIDTH))
    assert packed_bytes() - before == pytest.approx(BLOCK_BYTES * share, rel=0.01)
    del block, compiled
    assert packed_bytes() == before


def test_tied_weights_are_packed_once():
    before, block = packed_bytes(), Block()
    block.up.weight = block.gate.weight
    compiled = frozen(block)
    agrees(compiled, block, torch.randn(3, WIDTH))
    assert packed_bytes() - before == pytest.approx(BLOCK_BYTES * 2 / 3, rel=0.01)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_weight_that_matmul_broadcasts_is_packed_once(rows):
    before, layer = packed_bytes(), nn.Linear(WIDTH, HIDDEN, bias=False).requires_grad_(False)
    compiled = frozen(layer)
    agrees(compiled, layer, torch.randn(rows, 19, 2 * WIDTH).transpose(0, 1)[..., :WIDTH])
    assert packed_bytes() - before == pytest.approx(layer.weight.nbytes, rel=0.01)


def test_projections_of_one_input_share_a_launch(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path))
    block = Block()
    agrees(frozen(block), block, torch.randn(300, WIDTH))
    (host_ir,) = tmp_path.glob("*/host_ir.txt")
    assert host_ir.read_text().count("Launch ") == 2


def test_batch_norm_is_folded(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_DUMP_DIR", str(tmp_path))
    model = nn.Sequential(nn.Conv2d(8, 70, 3), nn.BatchNorm2d(70), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    agrees(frozen(model), model, torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last))
    (host_ir,) = tmp_path.glob("*/host_ir.txt")
    assert host_ir.read_text().split("host(")[-1].count("Launch ") == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    layer = nn.Linear(100, 70).to(dtype)
    for rows in (1, 20):
        agrees(frozen(layer), layer, torch.randn(rows, 100, dtype=dtype))


def test_a_mutated_buffer_is_not_frozen():
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.eye(8))

        def forward(self, x):
            y = x @ self.state
            self.state.mul_(2)
            return y

    ours, eagers, x = frozen(Drifting()), Drifting(), torch.randn(3, 8)
    for _ in range(3):
        torch.testing.assert_close(ours(x), eagers(x))


def test_weights_that_train_are_not_frozen():
    block, x = Block(), torch.randn(5, WIDTH)
    compiled = frozen(block)
    for _ in range(2):
        got, want = (torch.autograd.grad(each(x).square().sum(), block.up.weight) for each in (compiled, block))
        torch.testing.assert_close(got, want)
        block.up.weight.data.mul_(2)


def test_loading_a_state_dict_packs_again():
    block, x = Block(), torch.randn(5, WIDTH)
    compiled = frozen(block)
    agrees(compiled, block, x)
    block.load_state_dict(Block().state_dict())
    agrees(compiled, block, x)


@torch.no_grad()
def test_new_storage_at_the_old_address_packs_again():
    model, x, memory = nn.Linear(32, 32), torch.randn(4, 32), bytearray(4 * 32 * 32)
    compiled = torch.compile(model, backend="fusewright", options={"freeze": True})
    for _ in range(2):
        model.weight.data = torch.frombuffer(memory, dtype=torch.float32).view(32, 32).normal_()
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.load_state_dict(Block().state_dict()),
        pytest.param(lambda block: block.load_state_dict(Block().state_dict(), assign=True), marks=pytest.mark.slow),
        pytest.param(lambda block: block.to(torch.bfloat16).float(), marks=pytest.mark.slow),
        lambda block: torch.utils.swap_tensors(block.up.weight, block.gate.weight),
    ],
    ids=["load", "assign", "to", "swap"],
)
def test_swapped_weights_are_packed_again_and_still_freed(change, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    before, block, x = packed_bytes(), Block(), torch.randn(5, WIDTH)
    compiled = frozen(block, narrow_weights=False)
    for _ in range(3):
        agrees(compiled, block, x)
        assert packed_bytes() - before == pytest.approx(BLOCK_BYTES, rel=0.01)
        change(block)
    del block, compiled
    assert packed_bytes() == before
