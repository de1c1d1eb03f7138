import pytest
import torch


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
