"""Draws a program on tokens: inputs and masks, a few layers, and one or two endings."""

import random
import re
from dataclasses import replace

import torch

from random_programs.generate import Source
from random_programs.kinds import ARCHIVE, BACKEND, FREEZE, GRADIENTS, PROGRAM, Kind
from random_programs.tokens import layers
from random_programs.tokens.endings import ENDINGS, everything
from random_programs.tokens.inputs import PADDINGS, RIGHT, VOCABULARY, Batch, PerToken, Run, Weight
from random_programs.tokens.masks import Tokens, from_condition, new_mask

_NAME = re.compile(r"\b[xwv]\d+\b")
_RUNS = 7
_LOOKALIKE_CHANCE = 0.1  # at each place that could have one, so that few programs have two
_ROUTES = {BACKEND: 45, GRADIENTS: 20, FREEZE: 8, PROGRAM: 22, ARCHIVE: 5}
_ROUTES_WITHOUT_CODE = {BACKEND: 90, GRADIENTS: 10}
# Tracing with symbols costs ten times as much.
_DYNAMIC_SHARE, _DYNAMIC_SHARE_WITHOUT_CODE = 0.15, 0.01


def kind_of(seed, *, generates_code):
    chooser = random.Random(f"tokens {seed}")
    routes = _ROUTES if generates_code else _ROUTES_WITHOUT_CODE
    (route,) = chooser.choices(list(routes), list(routes.values()))
    return Kind(route, chooser.random() < (_DYNAMIC_SHARE if generates_code else _DYNAMIC_SHARE_WITHOUT_CODE))


class TokenProgram(Source):
    """One compilation of it serves all its runs, each of which `plan` describes."""

    def __init__(self, seed, kind):
        super().__init__(seed, kind)
        self.dtype = torch.float64 if self.chance(0.08) else torch.float32
        self.is_causal = self.chance(0.3)
        self.runs, self.plan = range(_RUNS), self._draw_plan()
        self.width, sizes = self._draw_sizes()
        self.longest = max(length for _, length in sizes) + 4
        self.batch = self.new_batch(sizes)
        self._may_mislead, self.has_lookalike = self.chance(0.6), False
        self._draw_steps()
        self._remove_unused()
        self.weights = [name for name, each in self.inputs.items() if isinstance(each, Weight)]

    def _draw_plan(self):
        plain = [Run(padding) for padding in self.random.sample(PADDINGS, _RUNS - 2)]
        large = Run(self.pick(*PADDINGS[:3]), magnitude=self.pick(30, 1e3, 1e6, 1e12))
        # A call after an error must still be right.
        return (*plain[:2], large, *plain[2:-1], Run(self.pick(RIGHT, *PADDINGS[:4]), has_bad_index=True), plain[-1])

    def _draw_sizes(self):
        """The width, and for each run the number of sequences and their length."""
        width, count, length = self.pick(4, 8, 8), self.pick(2, 2, 3, 3, 1), self.pick(3, 5, 6, 8)
        if self.dynamic:
            # The first has sizes that differ, so that tracing takes none for another.
            first = self.pick(2, 3), self.pick(5, 7)
            counts = (first[0],) if self.chance(0.3) else (2, 3, 4)
            return width, (first, *((self.pick(*counts), self.pick(4, 6, 9, 19)) for _ in self.runs[1:]))
        if self.chance(0.2):
            width = count = length = 4
        elif self.chance(0.08):
            width, count, length = self.pick(16, 40), self.pick(2, 5), self.pick(17, 37, 70)
        return width, ((count, length),) * _RUNS

    def _draw_steps(self):
        tokens = self.new_tokens(self.batch)
        # Rows are skipped only where that saves a product some work.
        steps = [self.pick(layers.linear, layers.feed_forward)]
        steps += [self.pick(*layers.ROW_WISE) for _ in range(self.pick(0, 1, 1, 2))]
        steps += [layers.self_attention] * self.pick(0, 1, 1, 1, 1, 1, 2)
        steps += [layers.cross_attention] * self.chance(0.1)
        steps += [layers.across_tokens] * self.misleads(2.5)
        self.random.shuffle(steps)
        history = []
        for step in steps:
            if self.chance(0.04):
                tokens = self._with_other_length(tokens)
            tokens = self.then(tokens, step)
            history.append(tokens)
        self.outputs.append(self.assign(self.pick(*ENDINGS)(self, tokens)))
        if self.chance(0.15):
            self.outputs.append(self.assign(self.pick(*ENDINGS)(self, self.pick(*history))))
        if self.misleads():
            self.outputs.append(self.assign(everything(self, self.pick(*history))))

    def _with_other_length(self, tokens):
        template = self.pick("{}[:, 1:]", "torch.cat([{0}[:, :1], {0}], 1)")
        return Tokens(self.assign(template.format(tokens)), tokens.mask.changed(template), None)

    def _remove_unused(self):
        """Steps name more values and weights than the choice that they then make needs."""
        used, kept = set(self.outputs), []
        for line in reversed(self.lines):
            if line.partition(" = ")[0] in used:
                used.update(_NAME.findall(line))
                kept.append(line)
        self.lines = kept[::-1]
        self.inputs = {name: each for name, each in self.inputs.items() if name in used}

    def misleads(self, weight=1):
        """Whether to draw a lookalike here."""
        chosen = self._may_mislead and self.chance(weight * _LOOKALIKE_CHANCE)
        self.has_lookalike |= chosen
        return chosen

    def is_square(self, *tokens):
        """Whether all their axes have one size, so that one can be taken for another."""
        return all(each.batch and {*each.batch.sizes} == {(self.width, self.width)} for each in tokens)

    def assign(self, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def then(self, tokens, step):
        return replace(tokens, name=self.assign(step(self, tokens)))

    def weight(self, *shape):
        name, scale = f"w{len(self.inputs)}", shape[-1] ** -0.5 if len(shape) > 1 else 0.7
        self.inputs[name] = Weight(self.random.randrange(1000), shape, scale, self.dtype, self._is_trained(0.9))
        return name

    def per_token(self, batch, form, dtype, width=0):
        name, is_trained = f"x{len(self.inputs)}", form in ("floats", "per_sequence") and self._is_trained(0.7)
        # A mask may be trained too, and the gradient of a zero in it is the row that it hides.
        is_trained |= form == "mask" and dtype.is_floating_point and self._is_trained(0.2)
        self.inputs[name] = PerToken(self.random.randrange(1000), batch, form, dtype, width, is_trained)
        return name

    def _is_trained(self, probability):
        # The draw is made on every route, so that a seed has one program.
        return self.chance(probability) and self.kind.route == GRADIENTS

    def new_batch(self, sizes=None):
        """With no `sizes`, it has as many sequences as the first batch, and perhaps another length."""
        longer = self.pick(0, 0, 1, 2)
        sizes = sizes or tuple((count, length + longer) for count, length in self.batch.sizes)
        return Batch(self.random.randrange(1 << 30), sizes, self.plan)

    def new_tokens(self, batch):
        if self.chance(0.55):
            name = self.per_token(batch, "floats", self.dtype, self.width)
            return Tokens(name, new_mask(self, batch, f"{name}.shape[1]"), batch)
        shows_padding = self.chance(0.2)
        ids = self.per_token(batch, "ids_padded_with_zero" if shows_padding else "ids", torch.int64)
        mask = from_condition(self, f"({ids} != 0)") if shows_padding else new_mask(self, batch, f"{ids}.shape[1]")
        table = self.weight(VOCABULARY, self.width)
        looked_up = self.pick(f"F.embedding({ids}, {table})", f"F.embedding({ids}, {table}, 0)", f"{table}[{ids}]")
        return Tokens(self.assign(f"{looked_up} * {self.width**0.5:.2f}"), mask, batch)

    def arguments(self, run):
        return [each.tensor(run) for each in self.inputs.values()]

    def __str__(self):
        tensors = zip(self.inputs.items(), self.arguments(0), strict=True)
        inputs = [f"# {name}: {getattr(x, 'form', 'weight')}, {t.dtype}, {list(t.shape)}" for (name, x), t in tensors]
        runs = [f"# run {run}: {self.batch.sizes[run]}, {each}" for run, each in enumerate(self.plan)]
        return self.heading + self.definition + "\n".join([*inputs, *runs, ""])
