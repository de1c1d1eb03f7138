import pytest
import torch

import fusewright

PAIRS = {
    "same": (lambda base: (base[:16], base[:16]), False),
    "shifted": (lambda base: (base[1:17], base[:16]), False),
    "one element shared": (lambda base: (base[:16], base[15:31]), False),
    "another storage object": (lambda base: (base[:16], torch.from_numpy(base.numpy())[3:19]), False),
    "adjacent": (lambda base: (base[:16], base[16:]), True),
}


def update_then_read(written, read):
    written.mul_(2)
    return read + 1


@pytest.mark.parametrize("traced_apart", [False, True])
@pytest.mark.parametrize("pair", PAIRS)
def test_only_a_call_whose_mutated_input_overlaps_runs_unfused(pair, traced_apart):
    split, is_fused = PAIRS[pair]
    compiled = torch.compile(update_then_read, backend="fusewright")
    if traced_apart:
        compiled(torch.zeros(16), torch.zeros(16))
    actual, expected, calls = torch.arange(32.0), torch.arange(32.0), fusewright.stats()["calls"]
    assert torch.equal(compiled(*split(actual)), update_then_read(*split(expected)))
    assert torch.equal(actual, expected)
    assert fusewright.stats()["calls"] - calls == is_fused
