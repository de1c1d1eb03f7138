import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo_and_seed():
    torch.compiler.reset()
    torch.manual_seed(0)
