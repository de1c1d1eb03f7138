"""FSDP fills a block's whole weights anew for each call, and hides that from PyTorch's count of updates."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x).tanh()


def check_updates_of_shards():
    model, twin, x = nn.Sequential(Block()), nn.Sequential(Block()), torch.randn(8, 64)
    twin.load_state_dict(model.state_dict())
    model[0].compile(backend="fusewright", options={"freeze": True})
    for module in (model[0], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    with torch.no_grad():
        for _ in range(12):  # a stale weight shows once its memory comes back at the same address
            assert_close(model(x), twin(x))
            for weight in (*model.parameters(), *twin.parameters()):
                weight.mul_(-1.1)


def test_freeze_sees_updates_of_the_shards(world):
    world(2)(check_updates_of_shards)
