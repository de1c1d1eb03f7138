"""Unmodified models under `context_parallel`, with the rest of PyTorch's parallelism, against one eager process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from ranks import compiled
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from examples import train_long_context as example
from fusewright.distributed import context_parallel, ring_attention, shard_sequence

LENGTH = 24


def small_llamas(layers=2):
    model = example.Llama(layers, width=32, depth=8)
    return model, copy.deepcopy(model)


def compare_gradients(model, reference, group, is_averaged):
    for parameter, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        grad = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
        if not is_averaged:
            dist.all_reduce(grad, group=group)
            grad /= dist.get_world_size(group)
        assert_close(grad, wanted.grad, rtol=1e-4, atol=1e-5 * wanted.grad.abs().max().item())


def compare_steps(model, reference, group=None, is_averaged=False):
    """The second step must compile nothing."""
    for step, stance in enumerate(["default", "fail_on_recompile"]):
        whole = example.batch(step, LENGTH)
        with torch.compiler.set_stance(stance):
            with context_parallel(group):
                loss = model(*(shard_sequence(each, -1, group=group) for each in whole))
            loss.backward()
        (wanted := reference(*whole)).backward()
        dist.all_reduce(total := loss.detach().clone(), group=group)
        assert_close(total / dist.get_world_size(group), wanted)
        compare_gradients(model, reference, group, is_averaged)
        model.zero_grad()
        reference.zero_grad()


def checkpointed(model, **options):
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, **options)
    return model


def check_ddp_around_compiled_checkpoints():
    model, reference = small_llamas(layers=1)
    model = compiled(checkpointed(model, use_reentrant=False))
    compare_steps(DistributedDataParallel(model), reference, is_averaged=True)


def check_fsdp_around_compiled_blocks():
    model, reference = small_llamas()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch._dynamo.config.patch(recompile_limit=1):
        for block in model.blocks:
            block.forward = compiled(block.forward)
        for block in checkpointed(model, use_reentrant=False).blocks:
            fully_shard(block, mesh=mesh)
        compare_steps(fully_shard(model, mesh=mesh), reference, is_averaged=True)


def check_eager_checkpoints():
    for use_reentrant in (False, True):
        model, reference = (each.double() for each in small_llamas())
        compare_steps(checkpointed(model, use_reentrant=use_reentrant), reference)


@pytest.mark.parametrize(
    "check", [check_ddp_around_compiled_checkpoints, check_fsdp_around_compiled_blocks, check_eager_checkpoints]
)
def test_data_parallelism_and_checkpointing(world, check):
    world(2)(check)


def check_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "tensor"))
    model, reference = small_llamas(layers=1)
    columns = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
    parallelize_module(
        model.blocks[0], mesh["tensor"], {**columns, "out": RowwiseParallel(), "down": RowwiseParallel()}
    )
    model.blocks[0].compile(backend="fusewright", fullgraph=True)
    compare_steps(model, reference, mesh["context"].get_group())

    whole = torch.randn(1, 4, 8, 4, dtype=torch.float64)
    q = distribute_tensor(shard_sequence(whole, 2, group=mesh["context"]), mesh["tensor"], [Shard(1)])
    wanted = shard_sequence(
        torch.nn.functional.scaled_dot_product_attention(whole, whole, whole), 2, group=mesh["context"]
    )
    for attention in (ring_attention, compiled(ring_attention)):
        assert_close(attention(q, q, q, group=mesh["context"]).full_tensor(), wanted)


@pytest.mark.slow
def test_tensor_parallelism_on_a_mesh(world):
    world(4)(check_tensor_parallelism)


def check_library_models():
    from transformers import AttentionInterface, LlamaConfig, LlamaModel
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaModel(LlamaConfig(vocab_size=example.VOCABULARY, num_hidden_layers=1, **sizes))
    if torch.__version__ < "2.13":  # there, Transformers builds a mask in every trace
        AttentionInterface.register("unmasked_sdpa", sdpa_attention_forward)
        llama.set_attn_implementation("unmasked_sdpa")

    def model(tokens, positions):
        return llama(tokens, position_ids=positions[None]).last_hidden_state

    whole = example.batch(0, LENGTH)[:2]
    with torch.no_grad():
        wanted = shard_sequence(model(*whole), 1)
        for run in (model, compiled(model)):
            with context_parallel():
                assert_close(run(*(shard_sequence(each, -1) for each in whole)), wanted)


def test_a_model_of_transformers(world):
    world(2)(check_library_models)


def check_tracing_through_the_context():
    def attend(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    def model(x):
        halves = (1 - x**2).unflatten(-1, (2, 4)).transpose(1, 2).contiguous().split(1, 1)
        chosen = torch.cond(x.abs().sum() >= 0, attend, torch.sin, (halves[0].clone(),))
        return chosen[:, 0] + checkpoint(attend, halves[1], use_reentrant=False)[:, 0], layer(x)

    def in_context(x):
        with context_parallel():
            return model(x)

    whole, layer = torch.randn(1, 8, 8), torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    traced, traced_around = (compiled(each, backend="eager", dynamic=False) for each in (model, in_context))
    with torch.no_grad():
        wanted = [shard_sequence(each, 1) for each in traced(whole)]
        shard = shard_sequence(whole, 1)
        alone = traced(shard)
        with context_parallel():
            assert_close(model(shard), wanted)
            assert_close(traced(shard), wanted)
        assert_close(traced_around(shard), wanted)
        assert_close(traced(shard), alone)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_trace_sees_the_context_in_branches_checkpoints_and_fused_layers(world):
    world(2)(check_tracing_through_the_context)
