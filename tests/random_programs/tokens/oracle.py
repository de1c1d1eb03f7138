"""What eager makes of one run of a program on tokens, and how near to that a compiled call must come."""

import functools

import torch
from differences import Difference

from random_programs.oracle import Call, Oracle, differentiate
from random_programs.tokens.inputs import EMPTY_OR_FULL, FULL

HID_NON_FINITE = "gave a number where padding gave eager a NaN or an infinity"
SENSITIVE = "needed the bound from eager's own sensitivity to rounding"
# Relative to the largest value in a row of an output, or in a whole gradient, and at least to 1.
_TOLERANCES = {torch.float32: 2**-15, torch.float64: 2**-40}
_NUDGED_CALLS, _NUDGE_ULPS, _SPREADS_ALLOWED = 8, 4, 4


class TokenOracle(Oracle):
    """Only a bad index may make eager refuse a run."""

    def _may_refuse(self):
        return self._program.plan[self._run].has_bad_index

    def _call(self, watching_backward):
        return self._call_with(self._program.arguments(self._run))

    def _call_with(self, inputs):
        call = Call(inputs, self._program.function()(*inputs))
        if any(each.requires_grad for each in inputs):
            differentiate([call])
        return call

    @functools.cached_property
    def _nudged(self):
        """Eager's calls with each float moved by a few roundings. Masks stay as they are."""
        generator, calls = torch.Generator().manual_seed(0), []
        for _ in range(_NUDGED_CALLS):
            inputs = self._program.arguments(self._run)
            for each, tensor in zip(self._program.inputs.values(), inputs, strict=True):
                if getattr(each, "form", "floats") in ("floats", "per_sequence"):
                    noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
                    tensor.detach().mul_(1 + noise * _NUDGE_ULPS * torch.finfo(tensor.dtype).eps)
            calls.append(self._call_with(inputs))
        return calls

    def _places(self):
        names = list(self._program.inputs)
        outputs = [(name, "outputs", at) for at, name in enumerate(self._program.outputs)]
        return outputs + [(f"the gradient of {names[at]}", "gradients", at) for at in self._eager.gradients or ()]

    def _results(self, call):
        found = {}
        for place, group, at in self._places():
            got = getattr(call, group)[at].detach()
            if why := self._why_wrong(got, group, at):
                found[place] = Difference(why, got)
        return found

    def _why_wrong(self, got, group, at):
        wanted = getattr(self._eager, group)[at].detach()
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"is {got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}"
        is_same = (got == wanted) | (got.isnan() & wanted.isnan())
        if is_same.all():
            return None
        dims = [-1] if group == "outputs" else []
        error, bound = (got - wanted).abs(), _largest(wanted, dims).clamp(min=1) * _TOLERANCES[wanted.dtype]
        is_wrong = ~is_same & ~(error <= bound)
        if (is_wrong & ~wanted.isfinite()).any() and self._may_hide_non_finite(group):
            self.remarks.add(HID_NON_FINITE)
            is_wrong &= wanted.isfinite()
        if is_wrong.any():
            spreads = [_largest(getattr(each, group)[at].detach() - wanted, dims) for each in self._nudged]
            is_wrong &= ~(error <= bound + _SPREADS_ALLOWED * torch.stack(spreads).amax(0))
            self.remarks.add(SENSITIVE)
        if not is_wrong.any():
            return None
        first = tuple(is_wrong.nonzero()[0].tolist())
        return f"{is_wrong.sum()} of {wanted.numel()} differ, and {list(first)} is {got[first]}, not {wanted[first]}"

    def _may_hide_non_finite(self, group):
        """A sequence of nothing but padding keeps eager's NaN. Backward meets one in rows that no result reads."""
        return group == "gradients" or self._program.plan[self._run].padding not in (FULL, EMPTY_OR_FULL)


def _largest(tensor, dims):
    return tensor.nan_to_num(0, 0, 0).abs().amax(dims, keepdim=True)
