import secrets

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


@pytest.fixture(autouse=True, scope="session")
def private_seal_key():
    """With a key in this variable, the user's own is neither read nor made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_SEAL_KEY", secrets.token_hex())
        yield


@pytest.fixture(autouse=True, scope="session")
def bfloat16_products_are_generated():
    """On some CPUs they would be left to ATen, and tests that demand generated code would fail there alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusewright.lowering.rules.contractions._bfloat16_instructions", list)
        yield


@pytest.fixture
def timed(monkeypatch):
    """Has tuning's last candidate always win. Lists each winner as it is found."""
    winners = []

    def seconds_per_call(contraction, schedules, *_):
        winners.append(str(schedules[-1]))
        return [1.0] * (len(schedules) - 1) + [0.5]

    monkeypatch.setattr("fusewright.runtime.tuning.seconds_per_call", seconds_per_call)
    return winners
