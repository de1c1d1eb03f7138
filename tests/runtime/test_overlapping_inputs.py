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


def test_inputs_that_share_storage_keep_their_lazy_signs():
    z = torch.randn(4, dtype=torch.complex64)
    for fn, inputs in (
        (lambda a, b: a * 2 + b, (z.real, z.conj().imag)),
        (lambda a, b: a.imag * 2 + b.imag, (z, z.conj())),
    ):
        torch.testing.assert_close(torch.compile(fn, backend="fusewright")(*inputs), fn(*inputs))


def test_gradients_of_as_strided_on_inputs_that_share_storage():
    def fn(a, b):
        return (a.as_strided((2, 2), (2, 1), 3) * b.as_strided((2, 2), (1, 2), 11)).sum()

    z = torch.randn(20, requires_grad=True)
    results = [each(z[2:8], z[10:18]) for each in (torch.compile(fn, backend="fusewright"), fn)]
    torch.testing.assert_close(*(torch.autograd.grad(each, z) for each in results))
