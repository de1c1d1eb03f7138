"""A small transformer, compiled, checked against eager and timed."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import nn
from torch.nn import functional

import fusewright

LAYERS = 4
WIDTH = 256
HEADS = 4
TOKENS = 32
VOCABULARY = 1000
TOLERANCE = 1e-4
_ROUNDS = 7
_CALLS_PER_ROUND = 5


class TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return result


def transformer() -> nn.Module:
    blocks = (TransformerLayer() for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))


def _seconds_per_call(model: Callable[[torch.Tensor], object], tokens: torch.Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        model(tokens)
    return (time.perf_counter() - start) / calls


def _kibibytes(count: int) -> str:
    return f"{count / 1024:,.0f} KiB"


@torch.no_grad()
def run_demo() -> dict[str, str]:
    """What was measured, by label. Raises if the compiled model disagrees with eager."""
    torch.manual_seed(0)
    model = transformer().eval()
    tokens = torch.randint(VOCABULARY, (1, TOKENS))
    compiled = torch.compile(model, backend="fusewright", options={"freeze": True}, fullgraph=True)
    first_call = _seconds_per_call(compiled, tokens, 1)
    difference = (compiled(tokens) - model(tokens)).abs().max().item()
    if not difference <= TOLERANCE:
        raise fusewright.FusewrightError(f"the compiled model differs from eager by {difference:.1e}")
    # Taking turns exposes both to the same noise.
    rounds = [[_seconds_per_call(each, tokens, _CALLS_PER_ROUND) for each in (model, compiled)] for _ in range(_ROUNDS)]
    eager, fused = map(median, zip(*rounds, strict=True))
    held = fusewright.stats()
    return {
        "Model": f"{LAYERS}-layer transformer, width {WIDTH}, {TOKENS} tokens, frozen weights",
        "Check": f"matches eager, largest difference {difference:.1e}",
        "First call": f"{first_call:.1f} s",
        "Speed-up": f"{eager / fused:.2f}x ({eager * 1e3:.2f} ms eager, {fused * 1e3:.2f} ms compiled)",
        "Threads": str(torch.get_num_threads()),
        "Kernels": f"{held['kernels_loaded']} distinct, {_kibibytes(held['code_bytes'])} of machine code",
        "Memory": f"{_kibibytes(held['arena_bytes'])} of arena and scratch, "
        f"{_kibibytes(held['last_call_peak_bytes'])} of intermediates live at the peak",
    }
