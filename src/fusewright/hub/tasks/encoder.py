"""What the tasks that read text in one pass share: compiling the model with its head, and running it on batches.

The head is compiled too, and no result shows a padded position. That is all it takes for padding to be skipped.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fusewright.hub import sizes
from fusewright.hub.errors import RequestError
from fusewright.hub.merging import Merger
from fusewright.hub.tasks import samples
from fusewright.hub.tasks.rows import Row, RowMaker, Text
from fusewright.hub.tasks.task import Options, Parts, Task
from fusewright.hub.tokenizer import tokenizer_files
from fusewright.serving.program import Program, compile, instance_of

Floats = NDArray[np.float32]
# For a model that states no length, or one that no CPU would get through.
LONGEST = 32768
# With padding, for which a call's memory is planned although it is not computed.
_TOKENS_IN_A_CALL = 4096
# An encoding takes some hundred bytes for each token, so a corpus is not tokenised whole.
TEXTS_AT_ONCE = 512
_PADDING_TOLERANCE = 1e-4


class Answer(NamedTuple):
    values: Floats  # a vector or a score for each input
    tokens: int  # how many the model read


class Head(nn.Module):
    """A model with what follows it. Its arguments are those of the compiled program, and it gives one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        prompt_length: Tensor | None = None,
    ) -> Tensor:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        return self.results({name: each for name, each in given.items() if each is not None}, prompt_length)

    def results(self, inputs: dict[str, Tensor], prompt_length: Tensor | None) -> Tensor:
        logits: Tensor = self.model(**inputs, return_dict=True).logits
        return logits


def compile_encoder(
    head: Head,
    tokenizer: Any,
    options: Options,
    settings: Mapping[str, Any],
    texts: Sequence[Text] = samples.SENTENCES,
    *,
    takes_prompt_length: bool = False,
) -> Parts:
    """Compiles a head for any batch, and any length that the model and its tokenizer allow, on the example `texts`."""
    max_length = min(tokenizer.model_max_length, sizes.most_tokens(head) or LONGEST, LONGEST)
    files = tokenizer_files(tokenizer)
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] if "token_type_ids" in tokenizer.model_input_names else []
    names += ["prompt_length"] if takes_prompt_length else []
    # A classifier on a decoder finds the last token by the config's padding.
    config: Any = next(each.config for each in head.modules() if hasattr(each, "get_input_embeddings"))
    stated = getattr(config.get_text_config(), "pad_token_id", None), tokenizer.pad_token_id
    padding = next((each for each in stated if each is not None and each >= 0), 0)
    rows = RowMaker(files, max_length, tokenizer.truncation_side).rows(texts)
    batches = _ignores_padding(head.eval(), rows, names, padding)
    example = padded(rows if batches else rows[:1], names, padding)
    shapes = sizes.dynamic_shapes(head, example, max_length)
    if not batches:
        shapes = {name: {at: dim for at, dim in (dims or {}).items() if at} for name, dims in shapes.items()}
    program = compile(head, (), example, shapes, **options._asdict())
    own = {"max_length": max_length, "truncation_side": tokenizer.truncation_side, "padding": padding}
    return Parts(program, files, {**own, "batches": batches, **settings})


@torch.no_grad()
def _ignores_padding(head: Head, rows: Sequence[Row], names: Sequence[str], padding: int) -> bool:
    """Whether texts can share a batch. FNet mixes padding in, and a GPT-2 that has no token for it raises."""
    shortest = min(rows, key=lambda each: len(each.ids))
    alone = head(**padded([shortest], names, padding))[0].reshape(-1)
    try:
        among_others = head(**padded([shortest, *rows], names, padding))[0].reshape(-1)[: len(alone)]
    except ValueError:
        return False
    return bool((among_others - alone).norm() <= _PADDING_TOLERANCE * alone.norm())


def padded(rows: Sequence[Row], names: Sequence[str], padding: int) -> dict[str, Tensor]:
    """The arguments of these names. Padding is on the right, where it moves no token's position."""
    lengths = np.array([len(each.ids) for each in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(is_real.shape, padding, np.int64)
    ids[is_real] = [token for each in rows for token in each.ids]
    type_ids = np.zeros_like(ids)
    type_ids[is_real] = [kind for each in rows for kind in each.type_ids]
    arrays = {
        "input_ids": ids,
        "attention_mask": is_real.astype(np.int64),
        "token_type_ids": type_ids,
        "prompt_length": np.array([each.prompt_length for each in rows], np.int64),
    }
    return {name: torch.from_numpy(arrays[name]) for name in names}


class Encoder(Task[Program]):
    """A task whose program is a `Head`."""

    compiled_class = Program

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        self.max_length = self.setting("max_length", int)
        self._maker = RowMaker(self.files, self.max_length, self.setting("truncation_side", str))
        self._padding = self.setting("padding", int)
        self._tokens_in_a_call = _TOKENS_IN_A_CALL if self.setting("batches", bool) else 0
        self._names = list(instance_of(compiled).model.signature.parameters)
        if self.max_length > LONGEST:
            raise ValueError(f"max_length is over {LONGEST}")
        # A call shows that the program takes what this task gives it.
        self._result_shape = self._run([Row([self._padding] * 2, [0, 0])])[0].shape

    def _rows(self, inputs: Sequence[Any]) -> list[Row]:
        return self._maker.rows(inputs)

    def _values(self, inputs: Sequence[Any]) -> Floats:
        """The result of each input, for a head whose results do not vary with the length."""
        values = np.empty((len(inputs), *self._result_shape), np.float32)
        for start in range(0, len(inputs), TEXTS_AT_ONCE):
            values[start : start + TEXTS_AT_ONCE] = self._run(self._rows(inputs[start : start + TEXTS_AT_ONCE]))
        return values

    def _run(self, rows: Sequence[Row]) -> list[Floats]:
        """Each row's result."""
        results: dict[int, Floats] = {}
        for call in self._calls(rows):
            arguments = padded([rows[at] for at in call], self._names, self._padding)
            results.update(zip(call, self.compiled(**arguments).numpy(), strict=True))
        return [results[at] for at in range(len(rows))]

    def _calls(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """Which rows go together: those of like length, as many as a call may hold."""
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at].ids))
        if order and not rows[order[-1]].ids:
            raise RequestError("a text is empty, and this model has no token to put in its place", "input")
        start = 0
        while start < len(order):
            count = max(1, self._tokens_in_a_call // len(rows[order[start]].ids))
            yield order[start : start + count]
            start += count


class MergingEncoder(Encoder):
    """An encoder that also takes requests from many threads, and runs them in one batch."""

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        self._merger = Merger(self._counted_results)

    def _counted_results(self, inputs: Sequence[Any]) -> list[tuple[Floats, int]]:
        rows = self._rows(inputs)
        return [(result, len(row.ids)) for result, row in zip(self._run(rows), rows, strict=True)]

    def _submit(
        self,
        inputs: Sequence[Any],
        sizes: Sequence[int],
        param: str,
        adjust: Callable[[Floats], Floats] = lambda same: same,
    ) -> Future[Answer]:
        def finish(results: list[tuple[Floats, int]]) -> Answer:
            values = np.stack([each for each, _ in results])
            return Answer(adjust(values), sum(count for _, count in results))

        return self._merger.submit(inputs, sizes, finish, param)

    def close(self) -> None:
        self._merger.close()
