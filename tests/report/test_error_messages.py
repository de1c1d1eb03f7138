import pytest
import torch

import fusewright
from fusewright.llvm.target import named_targets


def call(**settings):
    return torch.compile(lambda x: x + 1, backend="fusewright", **settings)(torch.zeros(3))


def own_error(**settings):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as raised:
        call(**settings)
    assert isinstance(raised.value.inner_exception, fusewright.FusewrightError)
    return str(raised.value.inner_exception)


def test_an_unknown_option_lists_the_known_ones():
    assert own_error(options={"frieze": True}).startswith("unknown option 'frieze'; the known ones are freeze")


def test_an_option_of_the_wrong_type():
    assert own_error(options={"freeze": "no"}) == "the option 'freeze' takes True or False, not 'no'"


def test_an_unknown_mode_lists_the_known_ones():
    assert own_error(mode="fast").startswith("unknown mode 'fast'; the known ones are default")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_standard_modes_are_accepted(mode):
    assert call(mode=mode).tolist() == [1, 1, 1]


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(fusewright.FusewrightError, match="unknown target 'z80'; the known ones are host, sse2"):
        fusewright.explain(torch.sin, torch.zeros(3), target="z80")


def test_a_target_that_cannot_run_here(monkeypatch):
    foreign = next(name for name, target in named_targets().items() if not target.runs_here)
    monkeypatch.setenv("FUSEWRIGHT_TARGET", foreign)
    assert own_error() == f"this machine cannot run code for the target {foreign!r}"


@pytest.mark.parametrize(
    ("fn", "kind", "message"),
    [
        (lambda x: x[x + 3], IndexError, "index out of range"),
        (lambda x: x // x, ZeroDivisionError, "integer division by zero"),
    ],
)
def test_a_fault_in_a_kernel_names_the_users_line(fn, kind, message):
    with pytest.raises(kind, match=rf"{message} in aten.*error_messages.py:{fn.__code__.co_firstlineno}") as raised:
        torch.compile(fn, backend="fusewright")(torch.arange(3))
    assert isinstance(raised.value, fusewright.FusewrightError)
    assert fusewright.stats()["arena_bytes_in_use"] == 0
