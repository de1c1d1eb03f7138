"""`freeze` sees each update that goes through PyTorch, also those that PyTorch does not count."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import settled_stats
from torch import nn
from torch.testing import assert_close

from fusewright.runtime import frozen


def frozen_model(model, **options):
    return torch.compile(model, backend="fusewright", options={"freeze": True, **options})


def layers():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64)).eval()


def check_after_each(update, model, monkeypatch, tolerance=1e-4, **options):
    """A call that follows no update packs nothing."""
    fast, x, results = frozen_model(model, **options), torch.randn(8, 64), []
    for _ in range(3):
        with torch.no_grad():
            results.append(fast(x))
            assert_close(results[-1], model(x), atol=tolerance, rtol=tolerance)
            with monkeypatch.context() as patch:
                patch.setattr(frozen, "fold_and_pack", None)
                assert fast(x).equal(results[-1])
        update()
    assert not torch.allclose(*results[1:], atol=2 * tolerance)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad])
def test_a_fused_optimizer(kind, monkeypatch):
    model = layers()
    optimizer = kind(model.parameters(), lr=0.05, fused=True)

    def step():
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()

    check_after_each(step, model, monkeypatch)


def test_a_fused_optimizer_under_quantize(monkeypatch):
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    check_after_each(optimizer.step, model, monkeypatch, tolerance=0.2, quantize="int8")


@pytest.mark.parametrize("how", ["eager", "compiled", "inference"])
def test_the_statistics_of_batch_norm(how, monkeypatch):
    model = layers()
    training = torch.compile(model, backend="fusewright") if how == "compiled" else model

    def see_a_batch():
        model.train()
        with torch.inference_mode(how == "inference"):
            training(torch.randn(8, 64) * 5 + 3)
        model.eval()

    check_after_each(see_a_batch, model, monkeypatch)


@pytest.mark.parametrize("how", ["load", "in place"])
@torch.inference_mode()
def test_weights_made_in_inference_mode(how, monkeypatch):
    model = layers()
    updates = {
        "load": lambda: model.load_state_dict(layers().state_dict()),
        "in place": lambda: model[0].weight.mul_(2),
    }
    # Another instance of the class is frozen, and its graph must not serve this one.
    with torch.inference_mode(False):
        ordinary = layers()
    frozen_model(ordinary)(torch.randn(8, 64))
    check_after_each(updates[how], model, monkeypatch)


@torch.inference_mode()
def test_quantize_says_that_it_leaves_such_weights():
    model, x = layers(), torch.randn(8, 64)
    with pytest.warns(UserWarning, match="inference_mode"):
        assert_close(frozen_model(model, quantize="int8")(x), model(x))


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "IntxWeightOnlyConfig"]
)
def test_loading_into_a_quantised_subclass(config, monkeypatch):
    from torchao import quantization

    def quantised():
        model = nn.Sequential(nn.Linear(64, 64))
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    model, before = quantised(), settled_stats()["packed_weight_bytes"]
    check_after_each(lambda: model.load_state_dict(quantised().state_dict()), model, monkeypatch)
    assert settled_stats()["packed_weight_bytes"] > before


def test_a_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = layers()
        check_after_each(lambda: dist.scatter(model[0].weight.detach(), [torch.randn(64, 64)], 0), model, monkeypatch)
    finally:
        dist.destroy_process_group()


def test_an_update_of_one_instance_leaves_the_others_packed(monkeypatch):
    first, x = layers(), torch.randn(8, 64)
    second = copy.deepcopy(first)
    with torch.no_grad():
        wanted = frozen_model(second)(x)
    first(x).sum().backward()
    torch.optim.SGD(first.parameters(), fused=True).step()
    monkeypatch.setattr(frozen, "fold_and_pack", None)
    with torch.no_grad():
        assert frozen_model(second)(x).equal(wanted)


@pytest.mark.parametrize("is_shared_later", [False, True])
@torch.no_grad()
def test_weights_in_shared_memory(is_shared_later):
    model, x = layers(), torch.randn(8, 64)
    fast = frozen_model(model)
    if is_shared_later:
        fast(x)
    model.share_memory()
    for _ in range(2):
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
        model[0].weight.data.mul_(2)  # uncounted here, as another process's update is
