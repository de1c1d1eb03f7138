"""Padded batches and rows that no result reads, beside ONNX Runtime, OpenVINO, CTranslate2 and Inductor."""

import functools
from dataclasses import replace
from functools import partial

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks import real_data
from benchmarks.ctranslate2_peer import ctranslate2_calls
from benchmarks.harness import check_outputs, race, speedup, take_turns
from benchmarks.onnx_files import onnx_file
from benchmarks.onnx_runtimes import onnxruntime_calls, openvino_calls
from benchmarks.quantised_peers import int8_calls
from benchmarks.report import SHARE, TIMES, duration, durations, show
from benchmarks.suites.quantised import BERT, MINILM, checked_errors
from benchmarks.suites.training import step_times
from benchmarks.trainers import FineTunedLlama
from benchmarks.zoo import MAX_TOKENS, Reranker, SentenceEncoder

ONNX_PEERS = ("onnxruntime", "openvino")
CTRANSLATE2, INDUCTOR, EVERY_ROW, OURS = "ctranslate2", "inductor", "every-row", "fusewright"
CONTENDERS = (*ONNX_PEERS, CTRANSLATE2, INDUCTOR, EVERY_ROW, OURS)
ENCODERS = {"minilm": MINILM, "bert": BERT}
OTHER_ENCODERS = {
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "t5": "google-t5/t5-small",
}
IN_CTRANSLATE2 = ("minilm", "bert", "distilbert")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES_PER_BATCH = 24
AS_THEY_COME, SORTED = "as-they-come", "sorted"
SHARES = (1, 0.75, 0.5, 0.25)
# A call of BERT takes over a second, so this suite has fewer rounds than the others.
ROUNDS = 5
SECONDS_PER_CASE = 5
LENGTH = {1: Dim("length", min=2, max=MAX_TOKENS)}


class _ShowingEveryRow(torch.nn.Module):
    """Also returns the last hidden states, padding included, so that no row can be skipped."""

    def __init__(self, wrapper):
        super().__init__()
        self.wrapper = wrapper

    def forward(self, *args):
        states = []
        with self.wrapper.model.base_model.register_forward_hook(lambda _, __, result: states.append(result[0])):
            return self.wrapper(*args), *states


class _Encoder:
    """A sentence encoder, with the Programs that its cases share."""

    def __init__(self, name):
        self.name, self.repository = name, (ENCODERS | OTHER_ENCODERS)[name]
        self.model = SentenceEncoder("AutoModelForTextEncoding" if name == "t5" else "AutoModel", self.repository)
        (self.example,) = self.batches(1)
        self.program = functools.cache(self._compile)

    def batches(self, count, **options):
        return real_data.sentence_batches(self.repository, count, SENTENCES_PER_BATCH, **options)

    def full_batch(self, count, length):
        tokens = real_data.passages(self.repository, count, length)
        return tokens, torch.ones_like(tokens)

    def _compile(self, quantize):
        return fusewright.compile(self.model, self.example, dynamic_shapes=(LENGTH, LENGTH), quantize=quantize)

    def calls(self, contender, batches, is_int8):
        """One for each batch, with the inputs already in the form that the contender takes."""
        if contender == OURS:
            return [partial(self.program("int8" if is_int8 else None), *batch) for batch in batches]
        if contender == CTRANSLATE2:
            return ctranslate2_calls(self.repository, batches, "int8" if is_int8 else "float32")
        path = onnx_file(f"{self.name}-sentences", self.model, self.example, (LENGTH, LENGTH))
        if is_int8:
            calibration = _arrays(self.batches(2))
            return int8_calls(f"{contender}-int8", path, _arrays(batches), calibration, is_transformer=True)
        return _onnx_calls(contender, path, batches)


# Cases come model by model, so only the latest is kept.
_encoder = functools.lru_cache(maxsize=1)(_Encoder)


def _arrays(batches):
    return [[tensor.numpy() for tensor in batch] for batch in batches]


def _onnx_calls(peer, path, batches):
    make_calls = onnxruntime_calls if peer == "onnxruntime" else openvino_calls
    return make_calls(path, _arrays(batches), torch.get_num_threads())


def _in_turn(calls):
    return [call() for call in calls]


def _share_of_real_tokens(batches):
    return sum(batch[1].sum().item() for batch in batches) / sum(batch[1].numel() for batch in batches)


def _without_skipping(model, args):
    program = fusewright.compile(_ShowingEveryRow(model), args)
    return lambda: program(*args)[0]


def _sentences(case, name, precision, order, settings, report):
    peers = [*ONNX_PEERS, *[CTRANSLATE2] * (name in IN_CTRANSLATE2)]
    if not (entrants := settings.entrants([*peers, OURS])):
        return None
    encoder, is_int8 = _encoder(name), precision == "int8"
    batches = encoder.batches(2, by_length=True) if order == SORTED else [encoder.example]
    calls = {each: partial(_in_turn, encoder.calls(each, batches, is_int8)) for each in entrants}
    expected = torch.cat([encoder.model(*batch) for batch in batches])
    results = {each: torch.cat([*map(torch.as_tensor, tree_leaves(call()))]) for each, call in calls.items()}
    if is_int8:
        errors = checked_errors(case, results, expected)
        cells = {each: show(errors.get(each), "{:.1%}") for each in settings.entrants([*peers, OURS])}
        report.row("Error of the embeddings in int8", case, cells)
    else:
        for each, result in results.items():
            check_outputs(each, result, expected)
    times = take_turns(calls, settings, SECONDS_PER_CASE, separate_pools=True)
    over_onnx, over_ctranslate2 = speedup(times, OURS, ONNX_PEERS), speedup(times, OURS, [CTRANSLATE2])
    cells = {
        "real tokens": SHARE.format(_share_of_real_tokens(batches)),
        **durations(times, settings.entrants([*ONNX_PEERS, CTRANSLATE2, OURS])),
        "over ONNX Runtime and OpenVINO": show(over_onnx, TIMES),
        "over CTranslate2": show(over_ctranslate2, TIMES),
    }
    report.row("Sentence embeddings", case, cells)
    if order == AS_THEY_COME:
        report.target(f"Against the better of ONNX Runtime and OpenVINO, {case}", over_onnx, TIMES, at_least=2.2)
        report.target(f"Against CTranslate2, {case}", over_ctranslate2, TIMES, at_least=1.3)
    return speedup(times, OURS, peers)


def _mask_with_share(share, count, length):
    """Lengths are spread evenly round their mean, as widely as they can be."""
    middle = share * length
    spread = min(middle - 2, length - middle)
    lengths = torch.linspace(middle + spread, middle - spread, count).round()
    return (torch.arange(length) < lengths[:, None]).long()


def _proportion(case, name, settings, report):
    if not settings.entrants([OURS]):
        return
    encoder = _encoder(name)
    tokens, _ = encoder.full_batch(SENTENCES_PER_BATCH, 64)
    batches = {share: (tokens, _mask_with_share(share, *tokens.shape)) for share in SHARES}
    calls = {share: partial(encoder.program(None), *batch) for share, batch in batches.items()}
    for share, call in calls.items():
        check_outputs(OURS, call(), encoder.model(*batches[share]))
    times = take_turns(calls, settings, SECONDS_PER_CASE)
    of_full = {share: times[share] / times[1] for share in SHARES[1:]}
    cells = {f"{SHARE.format(share)} real": SHARE.format(each) for share, each in of_full.items()}
    report.row("Time as a share of a full batch's", case, {"full batch": duration(times[1]), **cells})
    excess = {SHARE.format(share): each - _share_of_real_tokens([batches[share]]) for share, each in of_full.items()}
    report.worst_target(f"Share of the time less that of the tokens, {name}", excess, "{:.1%}", at_most=0.05)


def _no_padding(case, name, shape, settings, report):
    if not (entrants := settings.entrants([EVERY_ROW, OURS])):
        return
    encoder = _encoder(name)
    args = encoder.full_batch(*shape)
    calls = {each: _fusewright_call(each, encoder.model, args) for each in entrants}
    times = race(calls, encoder.model(*args), settings, SECONDS_PER_CASE)
    cost = speedup(times, EVERY_ROW, [OURS])
    report.row("No padding", case, {**durations(times, entrants), "time over every row's": show(cost, TIMES)})
    report.target(f"Time over that of computing every row, {case}", cost, TIMES, at_most=1.02)


def _fusewright_call(contender, model, args):
    return _without_skipping(model, args) if contender == EVERY_ROW else partial(fusewright.compile(model, args), *args)


def _reranker(case, most_tokens, settings, report):
    if not (entrants := settings.entrants([*ONNX_PEERS, EVERY_ROW, OURS])):
        return None
    model = Reranker("AutoModelForSequenceClassification", RERANKER)
    args = real_data.query_and_passages(RERANKER, 16, most_tokens)
    calls = {
        each: _onnx_calls(each, onnx_file(case, model, args), [args])[0]
        if each in ONNX_PEERS
        else _fusewright_call(each, model, args)
        for each in entrants
    }
    times = race(calls, model(*args), settings, SECONDS_PER_CASE, separate_pools=True)
    over_onnx, over_every_row = speedup(times, OURS, ONNX_PEERS), speedup(times, OURS, [EVERY_ROW])
    share = _share_of_real_tokens([args])
    cells = {
        "real tokens": SHARE.format(share),
        **durations(times, entrants),
        "over ONNX Runtime and OpenVINO": show(over_onnx, TIMES),
        "over every row": show(over_every_row, TIMES),
    }
    report.row("Reranking", case, cells)
    if share == 1:
        report.target("A reranker with no padding, against computing every row", over_every_row, TIMES, at_least=1.12)
    return over_onnx


def _fine_tuning(case, settings, report):
    if not (entrants := settings.entrants([INDUCTOR, OURS])):
        return
    torch.compiler.reset()
    times = step_times(FineTunedLlama, entrants, settings)
    gain = speedup(times, OURS, [INDUCTOR])
    report.row("Fine-tuning step", case, {**durations(times, entrants), "speed-up": show(gain, TIMES)})
    report.target("Fine-tuning on padded examples, against Inductor", gain, TIMES, at_least=2)
    report.compare("Fine-tuning on padded examples", "Inductor", {case: gain})


def _cases():
    """Each takes its name, the settings and the report. Those with served peers give their speed-up over the best."""
    cases = {}
    for name in ENCODERS:
        for precision in ("float32", "int8"):
            for order in (AS_THEY_COME, SORTED):
                cases[f"{name}-{precision}-{order}"] = _sentences, name, precision, order
        cases[f"{name}-shares"] = _proportion, name
        cases[f"{name}-full-batch"] = _no_padding, name, (8, 64)
        cases[f"{name}-one-sentence"] = _no_padding, name, (1, 12)
    for name in OTHER_ENCODERS:
        cases[f"{name}-float32-{AS_THEY_COME}"] = _sentences, name, "float32", AS_THEY_COME
    # Every pair has more than 64 tokens, so cutting them there leaves no padding.
    cases["reranker-full"] = _reranker, 64
    cases["reranker-padded"] = _reranker, MAX_TOKENS
    cases["llama-fine-tuning"] = (_fine_tuning,)
    return cases


def run(settings, report):
    settings, cases = replace(settings, rounds=settings.rounds or ROUNDS), _cases()
    speedups = {}
    for case in settings.cases(cases):
        measure, *details = cases[case]
        speedups[case] = measure(case, *details, settings, report)
    _encoder.cache_clear()
    report.compare("Padded batches, served", "ONNX Runtime, OpenVINO, CTranslate2", speedups)
