import pytest
import torch

# `make test` must fit in CI's time on any machine, so these run under `make test-slow`. Most are further cases of a
# test that stays. Each is the start of a test's name.
SLOW = (
    "test_greedy_tokens_are_those_of_transformers[qwen3",
    "test_greedy_tokens_are_those_of_transformers[gemma2",
    "test_matches_eager_in_a_tight_arena[distilgpt2",
    "test_matches_eager_in_a_tight_arena[smollm2",
    "test_matches_eager_in_a_tight_arena[vit",
    "test_pretrained_models_write_the_same_text[HuggingFaceTB",
    "test_prompt_and_decoding_share_one_copy_of_the_rounded_weights[mixtral",
    "test_prompt_and_decoding_share_one_copy_of_the_rounded_weights[gpt2",
    "test_swapped_weights_are_packed_again_and_still_freed[assign",
    "test_swapped_weights_are_packed_again_and_still_freed[to",
    "test_architecture[mixtral",
    "test_architecture[t5",
    "test_thousands_of_ops_need_no_deep_recursion[chain",
    "test_artifacts_reach_stderr_once[set_logs",
    "test_generated_kernels_equal_unsharded_attention[4-",
    "test_the_code_for_avx512_reads_the_shared_weights_rightly_on_any_x86",
    "test_live_graphs_are_small_and_dropped_ones_leave_nothing",
    "test_the_example_matches_one_process",
    "test_tensor_parallelism_on_a_mesh",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith(SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def fresh_dynamo_and_seed():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield
