import pytest
import torch
from torch.optim import SGD, Adam, AdamW

import fusewright

OPTIMIZERS = {
    "sgd": lambda ps, **kw: SGD(ps, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01, **kw),
    "adam": lambda ps, **kw: Adam(ps, 0.01, weight_decay=0.1, amsgrad=True, maximize=True, **kw),
    "adamw": lambda ps, **kw: AdamW(ps, 0.01, **kw),
}


def twins(shapes):
    first = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return first, [each.detach().clone().requires_grad_() for each in first]


def give_gradients(ours, eagers):
    for one, other in zip(ours, eagers, strict=True):
        one.grad = torch.randn_like(one)
        other.grad = one.grad.clone()


@pytest.mark.parametrize(("name", "foreach"), [("sgd", True), ("adam", False), ("adamw", False), ("adamw", True)])
def test_a_step_is_eagers_and_takes_one_pass_per_parameter(name, foreach):
    # More parameters than fusion looks back over.
    ours, eagers = twins([(67, 33)] * (9 if foreach else 1) + [(2200,)])
    optimizer, reference = (OPTIMIZERS[name](each, foreach=foreach) for each in (ours, eagers))
    step = torch.compile(optimizer.step, backend="fusewright")
    for _ in range(4):
        give_gradients(ours, eagers)
        step()
        reference.step()
    torch.testing.assert_close(ours, eagers)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    report = fusewright.explain(optimizer.step)
    assert not report.fallbacks and report.arena_bytes < ours[0].nbytes
    passes = [each for each in report.kernels if "for i0" in each.source]
    assert sum(report.host_ir.count(f"Launch {each.name}(") for each in passes) == len(ours)


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_schedule_and_clipping(rate):
    ours, eagers = twins([(30, 7), (5,)])
    optimizers = [AdamW(each, rate(0.05)) for each in (ours, eagers)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in optimizers]

    def step(parameters, optimizer):
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    compiled = torch.compile(step, backend="fusewright")
    for _ in range(4):
        give_gradients(ours, eagers)
        compiled(ours, optimizers[0])
        step(eagers, optimizers[1])
        for each in schedules:
            each.step()
    torch.testing.assert_close(ours, eagers)


def test_foreach_ops():
    def fn(xs, ys, scale):
        return [
            torch._foreach_add(xs, [1, 2.5]),
            torch._foreach_add(xs, scale, alpha=2),
            torch._foreach_sub(xs, ys, alpha=3),
            torch._foreach_addcdiv(xs, ys, ys, [0.5, 2]),
            torch._foreach_lerp(xs, ys, 0.3),
            torch._foreach_maximum(xs, 0.1),
            torch._foreach_minimum(xs, ys),
            torch._foreach_pow(2, xs),
            torch._foreach_norm(xs, 1),
            torch._foreach_max(xs),
        ]

    args = *([torch.randn(3, 4), torch.randn(9).double()] for _ in range(2)), torch.tensor(0.5)
    torch.testing.assert_close(torch.compile(fn, backend="fusewright")(*args), fn(*args))
    assert not fusewright.explain(fn, *args).fallbacks
