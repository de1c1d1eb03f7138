"""What the tasks that read text in one pass share: compiling the model with its head, and running it on batches.

The head is compiled too, and no result shows a padded position. That is all it takes for padding to be skipped.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.export import Dim

from fusewright.hub import sizes
from fusewright.hub.errors import RequestError
from fusewright.hub.merging import Merger
from fusewright.hub.tasks import samples
from fusewright.hub.tasks.rows import Row, RowMaker, Text
from fusewright.hub.tasks.task import Options, Parts, Task
from fusewright.hub.tokenizer import tokenizer_files
from fusewright.serving.program import Program, compile, instance_of
from fusewright.support.errors import KernelIndexError

Floats = NDArray[np.float32]
# For a model that states no length, or one that no CPU would get through.
_LONGEST = 32768
# With padding, for which a call's memory is planned although it is not computed.
_TOKENS_IN_A_CALL = 4096
# A row takes far more memory than its text, so a corpus is not tokenised whole.
TEXTS_AT_ONCE = 512
# An encoder-decoder shifts its input by a token, and tracing takes what is left to be at least two.
_LEAST_SHIFTED_LENGTH = 3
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


class Layout(NamedTuple):
    """How rows become a program's arguments."""

    padding: int  # the token
    batches: bool = True  # whether rows can share a call
    least_length: int = 1  # with padding
    # BART and T5 classify by the last of this token, and take only batches whose rows have it equally often.
    counted_token: int = -1

    def arguments(self, rows: Sequence[Row], names: Sequence[str]) -> dict[str, Tensor]:
        """Padding is on the right, where it moves no token's position."""
        lengths = np.array([len(each.ids) for each in rows])
        is_real = np.arange(max(lengths.max(), self.least_length)) < lengths[:, None]
        ids = np.full(is_real.shape, self.padding, np.int64)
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

    def calls(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """Which rows go together: those of like length, as many as a call may hold."""
        groups = collections.defaultdict[int, list[int]](list)
        for at in sorted(range(len(rows)), key=lambda at: -len(rows[at].ids)):
            groups[rows[at].ids.count(self.counted_token)].append(at)
        for order in groups.values():
            start = 0
            while start < len(order):
                count = max(1, _TOKENS_IN_A_CALL // len(rows[order[start]].ids)) if self.batches else 1
                yield order[start : start + count]
                start += count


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
    max_length = min(tokenizer.model_max_length, sizes.most_tokens(head) or _LONGEST, _LONGEST)
    files = tokenizer_files(tokenizer)
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] if "token_type_ids" in tokenizer.model_input_names else []
    names += ["prompt_length"] if takes_prompt_length else []
    rows = RowMaker(files, max_length, tokenizer.truncation_side).rows(texts)
    layout = _layout_of(head.eval(), tokenizer, rows, names)
    example = layout.arguments(rows if layout.batches else rows[:1], names)
    batch = Dim(sizes.BATCH, min=1) if layout.batches else None
    dims = batch, Dim(sizes.LENGTH, min=layout.least_length, max=max_length)
    shapes = {name: dims[: each.dim()] for name, each in example.items()}
    program = compile(head, (), example, shapes, **options._asdict())
    own = {"max_length": max_length, "truncation_side": tokenizer.truncation_side, **layout._asdict()}
    return Parts(program, files, {**own, **settings})


def _layout_of(head: Head, tokenizer: Any, rows: Sequence[Row], names: Sequence[str]) -> Layout:
    config: Any = next(each.config for each in head.modules() if hasattr(each, "get_input_embeddings"))
    # A classifier on a decoder finds the last token by the config's padding.
    stated = getattr(config.get_text_config(), "pad_token_id", None), tokenizer.pad_token_id
    layout = Layout(padding=next((each for each in stated if each is not None and each >= 0), 0))
    if config.is_encoder_decoder:
        return layout._replace(least_length=_LEAST_SHIFTED_LENGTH, counted_token=config.eos_token_id)
    return layout._replace(batches=_ignores_padding(head, layout, rows, names))


@torch.no_grad()
def _ignores_padding(head: Head, layout: Layout, rows: Sequence[Row], names: Sequence[str]) -> bool:
    """Whether texts can share a batch. FNet mixes padding in, and a GPT-2 that has no token for it raises."""
    shortest = min(rows, key=lambda each: len(each.ids))
    alone = head(**layout.arguments([shortest], names))[0].reshape(-1)
    try:
        among_others = head(**layout.arguments([shortest, *rows], names))[0].reshape(-1)[: len(alone)]
    except ValueError:
        return False
    return bool((among_others - alone).norm() <= _PADDING_TOLERANCE * alone.norm())


class Encoder(Task[Program]):
    """A task whose program is a `Head`."""

    compiled_class = Program

    def __init__(self, compiled: Program) -> None:
        super().__init__(compiled)
        self.max_length = self.setting("max_length", int)
        self._maker = RowMaker(self.files, self.max_length, self.setting("truncation_side", str))
        self._layout = Layout(*(self.setting(name, kind) for name, kind in Layout.__annotations__.items()))
        self._names = list(instance_of(compiled).model.signature.parameters)
        if not self._layout.least_length <= self.max_length <= _LONGEST:
            raise ValueError(f"max_length is under the least length, or over {_LONGEST}")
        # A call shows that the program takes what this task gives it.
        self._result_shape = self._run(self._maker.rows([samples.QUERY, samples.SENTENCES[-1]]))[0].shape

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
        if not all(each.ids for each in rows):
            raise RequestError("a text is empty, and this model has no token to put in its place", "input")
        results: dict[int, Floats] = {}
        for call in self._layout.calls(rows):
            arguments = self._layout.arguments([rows[at] for at in call], self._names)
            try:
                results.update(zip(call, self.compiled(**arguments).numpy(), strict=True))
            except KernelIndexError as error:  # rows are cut to the model's positions, so only a token can be at fault
                message = "a text has a token that the tokenizer knows, but that the model has no embedding for"
                raise RequestError(message, "input") from error
        return [results[at] for at in range(len(rows))]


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
