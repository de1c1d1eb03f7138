"""t5-small beside CTranslate2, on real sentences: greedy and with beams, alone and in a batch."""

import functools
import itertools

from benchmarks import ctranslate2_peer, real_data
from benchmarks.suites.engine import texts
from fusewright.generation import Generator

CONTENDERS = texts.CONTENDERS
MODEL = "google-t5/t5-small"
SEARCHES = {"greedy": 1, "beams": 4}
BATCH = 16
# The case of one sentence translates so many, one after another, lest it rest on a single one.
SINGLE_SENTENCES = 4
WORDS = range(10, 26)
MAX_LENGTH = 128
MOST_TOKENS = 96
SECONDS_PER_CASE = 4
ROUNDS = 5
CASES = {
    f"{precision}-{search}-{'batch' if size > 1 else 'single'}": (precision, beams, size)
    for precision, (search, beams), size in itertools.product(texts.PRECISIONS, SEARCHES.items(), (1, BATCH))
}


def _batches(size):
    """Sentences at even steps through the text."""
    fitting = [each for each in real_data.sentences() if len(each.split()) in WORDS]
    chosen = [f"translate English to German: {each}" for each in fitting[:: len(fitting) // BATCH][:BATCH]]
    groups = [chosen] if size > 1 else [[each] for each in chosen[:SINGLE_SENTENCES]]
    return [real_data.tokenizer(MODEL)(each, padding=True, return_tensors="pt") for each in groups]


def _translate(model, batches, beams):
    # CTranslate2 also stops once as many hypotheses have ended as there are beams.
    search = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
    return [row for each in batches for row in model.generate(**each, **search, max_new_tokens=MOST_TOKENS).tolist()]


def _peers(servers, precision, batches, beams):
    tokenizer = real_data.tokenizer(MODEL)
    sources = [
        [[each for each in row.tokens if each != tokenizer.pad_token] for row in batch.encodings] for batch in batches
    ]
    options = {"beam_size": beams, "max_decoding_length": MOST_TOKENS}
    return servers.translations(MODEL, precision, sources, options)


def _decode(rows):
    """CTranslate2 spells its tokens out."""
    tokenizer = real_data.tokenizer(MODEL)
    numbers = [tokenizer.convert_tokens_to_ids(row) if isinstance(row[0], str) else row for row in rows]
    return tokenizer.batch_decode(numbers, skip_special_tokens=True)


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    cases = settings.cases(CASES)
    if texts.OURS not in entrants or not cases:
        return
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    compiled = functools.cache(
        lambda precision: Generator.compile(model, MAX_LENGTH, BATCH, texts.PRECISIONS[precision])
    )
    expected = functools.cache(lambda size, beams: _decode(_translate(model, _batches(size), beams)))
    timing = settings.with_rounds(ROUNDS), SECONDS_PER_CASE
    speedups = {}
    with ctranslate2_peer.Servers() as servers:
        for case in cases:
            precision, beams, size = CASES[case]
            batches = _batches(size)
            ours = functools.partial(_translate, compiled(precision), batches, beams)
            peers = _peers(servers, precision, batches, beams) if texts.PEER in entrants else {}
            speedups[case], cells = texts.compare(ours, peers, expected(size, beams), _decode, precision, *timing)
            report.row(f"Translating {SINGLE_SENTENCES} sentences one by one, or {BATCH} at once", case, cells)
    report.compare("Translation, float32 and int8", "CTranslate2", speedups)
    for precision in texts.PRECISIONS:
        own = {case: each for case, each in speedups.items() if CASES[case][0] == precision}
        report.worst_target("Translation against CTranslate2", own, at_least=2)
