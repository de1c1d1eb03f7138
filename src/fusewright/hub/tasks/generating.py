"""What the tasks on a Generator share: compiling one, and reading logits from it to compare with eager's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.generation.generator import Generator, engine_in, recompiled
from fusewright.generation.reads import Continuation, Prompt, Search, Source
from fusewright.hub.tasks.task import Options

# Below this, dividing by it could overflow, and sampling is as good as greedy.
LEAST_TEMPERATURE = 1e-5
# So many of a text's tokens are read one by one, as in decoding, and the others as a prompt.
_DECODED_TOKENS = 8


def compile_generator(model: Any, max_length: int, options: Options) -> Generator:
    generator = Generator.compile(model, max_length, quantize=options.quantize, threads=options.threads)
    return recompiled(generator, tune=True) if options.tune else generator


def paired_logits(
    generator: Generator, model: Any, tokens: Sequence[int], source: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The Generator's logits after each of a text's last tokens, and the model's. `source` is an encoder's input."""
    start = max(len(tokens) - _DECODED_TOKENS, 1)

    def search(_: None) -> Search[Tensor]:
        (logits,) = yield [Prompt(tokens[:start], None, None if source is None else Source(source))]
        rows = [logits[0].copy()]
        for token in tokens[start:]:
            (logits,) = yield [Continuation(0, [token])]
            rows.append(logits[0].copy())
        return torch.from_numpy(np.stack(rows))

    got = engine_in(generator).run(search, None, runs_user_code=False)
    text = torch.tensor([tokens])
    inputs = {"input_ids": text} if source is None else {model.main_input_name: source[None], "decoder_input_ids": text}
    with torch.no_grad():
        expected = model(**inputs).logits[0, start - 1 :]
    return _centred(got), _centred(expected)


def _centred(logits: Tensor) -> Tensor:
    """What all logits of a row share changes no token, and would hide an error."""
    return logits - logits.where(logits.isfinite(), torch.nan).nanmean(1, keepdim=True)
