"""Trains a small Llama on sequences that are split over ranks.

    torchrun --nproc-per-node 2 examples/train_long_context.py --check

The model knows nothing of ranks. With `--check`, rank 0 then trains it again by itself, in eager and on whole
sequences, and the two runs must give the same losses.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusewright.distributed import context_parallel, shard_sequence

VOCABULARY = 256


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.depth = depth
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x, cos, sin):
        h = self.attention_norm(x)
        q, k, v = (
            each(h).unflatten(-1, (-1, self.depth)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, layers=4, width=256, depth=64):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, depth) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.register_buffer("frequencies", 10000 ** -(torch.arange(0, depth, 2) / depth), persistent=False)

    def forward(self, tokens, positions, targets):
        angles = positions[:, None] * self.frequencies
        x = self.embedding(tokens)
        cos = angles.cos()
        sin = angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def batch(step, length, device="cpu"):
    """Tokens that count up in random strides, their positions, and the tokens that follow. Every rank gets the same."""
    strides = torch.randint(1, 4, (1, length + 1), generator=torch.Generator().manual_seed(step))
    text = (strides.cumsum(1) % VOCABULARY).to(device)
    return text[:, :-1], torch.arange(length, device=device), text[:, 1:]


def new_model(arguments, device):
    torch.manual_seed(0)
    model = Llama(arguments.layers, arguments.width).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def train_sharded(arguments, device):
    model, optimizer = new_model(arguments, device)
    for block in model.blocks:
        block.compile(backend="fusewright", fullgraph=True)
    # Each rank's loss is a mean over as many tokens, so the average that DDP takes is the whole sequence's gradient.
    model = DistributedDataParallel(model)
    for step in range(arguments.steps):
        # Targets are shifted and positions counted first, because neighbours may end up on different ranks.
        shards = [shard_sequence(each, -1) for each in batch(step, arguments.length, device)]
        with context_parallel():
            loss = model(*shards)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        yield total.item() / dist.get_world_size()


def train_alone(arguments, device):
    model, optimizer = new_model(arguments, device)
    for step in range(arguments.steps):
        loss = model(*batch(step, arguments.length, device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096, help="tokens in a whole sequence")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256, help="a multiple of 128")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--check", action="store_true", help="compare with one process")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    is_first = dist.get_rank() == 0
    losses = []
    for step, loss in enumerate(train_sharded(arguments, arguments.device)):
        losses.append(loss)
        if is_first:
            print(f"step {step}: loss {loss:.6f} on {dist.get_world_size()} ranks", flush=True)
    dist.destroy_process_group()
    if arguments.check and is_first:
        alone = list(train_alone(arguments, arguments.device))
        torch.testing.assert_close(losses, alone, rtol=1e-5, atol=0)
        print(f"One process gives the same losses: {', '.join(f'{loss:.6f}' for loss in alone)}")


if __name__ == "__main__":
    main()
