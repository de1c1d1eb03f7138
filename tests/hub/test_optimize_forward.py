"""`optimize` on models of transformers that are called directly or through a pipeline."""

import copy
import inspect
import pickle
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
from optimised import assert_same, batch, compiled, reported, tiny, with_twin
from PIL import Image
from pretrained_models import texts, tokenizer

import fusewright
from fusewright.hub import optimize, sizes
from fusewright.hub.in_place import data_writes, replacement
from fusewright.hub.in_place.snapshot import Snapshot

CLASSIFIER = "BertForSequenceClassification"
LABELS = ("contradiction", "neutral", "entailment")


def typed(*args, **kwargs):
    inputs = batch(*args, **kwargs)
    return inputs | {"token_type_ids": inputs["input_ids"] % 2}


@pytest.fixture(scope="module")
def shared():
    labels = {"id2label": dict(enumerate(LABELS)), "label2id": {each: at for at, each in enumerate(LABELS)}}
    # Otherwise the first call with labels would change the config.
    labels["problem_type"] = "single_label_classification"
    return with_twin(tiny(CLASSIFIER, attn_implementation="eager", **labels))


@pytest.fixture
def pair(shared):
    """An optimised classifier and its eager twin, whose weights are put back afterwards."""
    state = copy.deepcopy(shared[1].state_dict())
    yield shared
    for each in shared:
        each.eval().load_state_dict(state)


def check(pair, *args, **kwargs):
    assert_same(pair[0](*args, **kwargs), pair[1](*args, **kwargs))


def test_every_batch_and_length_runs_on_the_code_that_optimize_made(pair):
    rng = random.Random(0)
    shapes = [(1, 1), (1, 32), (70, 2), *((rng.randint(1, 9), rng.randint(1, 32)) for _ in range(20))]
    with compiled():
        for seed, shape in enumerate(shapes):
            check(pair, **typed(*shape, seed, pads_left=seed % 3 == 0))
        check(pair, *typed(3, 5).values(), return_dict=True, output_attentions=False, labels=None)
        check(pair, **{name: each[::2, 1:] for name, each in typed(6, 9).items()})
    (code,) = pair[0].forward.code.values()
    assert code.program.report.skipped


def test_the_model_looks_as_it_did(pair):
    model, eager = pair
    assert type(model) is type(eager)
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert list(model.state_dict()) == list(eager.state_dict())


def test_classifying_pipelines(pair):
    inputs = [each or "a" for each in texts(7, longest=8)]
    with compiled():
        for task, options in [
            ("text-classification", {"top_k": None}),
            ("zero-shot-classification", {"candidate_labels": ["cat", "mat"], "hypothesis_template": "on {}"}),
        ]:
            pipes = [transformers.pipeline(task, model=each, tokenizer=tokenizer()) for each in pair]
            check(pipes, inputs, **options)
            check(pipes, inputs, batch_size=4, **options)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("ner", "BertForTokenClassification"),
        pytest.param("fill-mask", "DistilBertForMaskedLM", marks=pytest.mark.slow),
        pytest.param("feature-extraction", "BertModel", marks=pytest.mark.slow),
    ],
)
def test_pipelines_of_tokens_and_their_padded_positions(task, name):
    pair = with_twin(tiny(name))
    pipes = [transformers.pipeline(task, model=each, tokenizer=tokenizer()) for each in pair]
    with compiled():
        check(pipes, [f"{each} [MASK]" for each in texts(5, longest=8)], batch_size=3)
        check(pair, **typed(4, 11))


@pytest.mark.slow
def test_zero_shot_with_bart_which_cannot_be_traced_for_every_length():
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layers.items()}
    pair = with_twin(tiny("BartForSequenceClassification", pad_token_id=0, eos_token_id=3, **settings))
    words = tokenizer(model_input_names=["input_ids", "attention_mask"])
    pipes = [transformers.pipeline("zero-shot-classification", model=each, tokenizer=words) for each in pair]
    with compiled():
        for rows in (1, 3):
            check(pipes, ["cat", "on the mat"], ["cat", "the mat"], hypothesis_template="{}", batch_size=rows)


def test_images_of_any_size():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    pair = with_twin(transformers.ResNetForImageClassification(config).eval())
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    pipes = [transformers.pipeline("image-classification", model=each, image_processor=processor) for each in pair]
    images = [Image.fromarray(np.random.default_rng(at).integers(0, 255, (40, 50, 3), np.uint8)) for at in range(3)]
    with compiled(compiles=2):
        check(pipes, images[0])
        check(pipes, images, batch_size=3)
        for height, width in [(40, 48), (33, 21), (32, 32)]:
            check(pair, torch.randn(2, 3, height, width))


def test_a_cache_in_the_result_is_one_that_eager_can_go_on_from():
    pair = with_twin(tiny("MistralModel", num_key_value_heads=1, sliding_window=32))
    inputs = batch(2, 9, pads_left=True)
    with compiled():
        check(pair, **inputs)
        caches = [each(**inputs).past_key_values for each in pair]
    following = {"input_ids": torch.tensor([[5], [6]]), "attention_mask": torch.ones(2, 10, dtype=torch.int64)}
    with reported("past_key_values is a DynamicCache"), torch.no_grad():
        assert_same(*(model(**following, past_key_values=cache) for model, cache in zip(pair, caches, strict=True)))
    with reported("size 1 of"), torch.no_grad():
        check(pair, **batch(1, 40))


def test_attentions_are_eagers_with_one_warning_at_the_users_line(pair):
    model, eager = pair
    with pytest.warns(UserWarning, match=r"Classification\.forward .* asks for attentions") as caught, torch.no_grad():
        for _ in range(2):
            check((model, eager), **typed(2, 5), output_attentions=True)
    assert [each.filename for each in caught] == [__file__]
    # transformers has now left hooks in the model.
    with compiled():
        check((model, eager), **typed(2, 5))


def test_a_bad_call_raises_eagers_error_and_spoils_nothing(pair):
    unknown = typed(2, 5) | {"input_ids": torch.full((2, 5), 10_000)}
    floats = typed(2, 5) | {"input_ids": torch.ones(2, 5)}
    for bad in (unknown, floats, typed(2, 33), {}):
        with pytest.raises((IndexError, RuntimeError, ValueError)) as expected, torch.no_grad():
            pair[1](**bad)
        with pytest.raises(expected.type) as got, warnings.catch_warnings(action="error"), torch.no_grad():
            pair[0](**bad)
        assert str(got.value) == str(expected.value)
    with compiled():
        check(pair, **typed(2, 5))


def test_training_is_eagers_and_its_weights_are_then_used_with_no_compile(pair):
    inputs = typed(4, 9)
    for model in pair:
        torch.manual_seed(1)
        with warnings.catch_warnings(action="ignore"):
            model.train()(**inputs, labels=torch.tensor([0, 1, 2, 0])).loss.backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
        model.zero_grad()
    with reported("training mode"), torch.no_grad():
        pair[0](**inputs)
    with reported("gradients"):
        assert pair[0].eval()(**inputs).logits.grad_fn is not None
    pair[1].eval()
    with compiled():
        check(pair, **inputs)


def _replace(model):
    model.classifier.weight = torch.nn.Parameter(model.classifier.weight * 2)


UPDATES = {
    "in place": lambda model: model.classifier.weight[1, 5:6].add_(3),
    "through data": lambda model: model.bert.pooler.dense.weight.data.mul_(0.5),
    "one element of a vector through data": lambda model: model.bert.pooler.dense.bias.data[7:8].fill_(2),
    "one element of a matrix through data": lambda model: model.bert.pooler.dense.weight.data[3, 5:6].add_(4),
    "one element through data and numpy": lambda model: model.bert.pooler.dense.weight.data.numpy()[2, 7:8].fill(3),
    "through numpy": lambda model: model.classifier.weight.detach().numpy().fill(0.1),
    "new data": lambda model: setattr(model.classifier.weight, "data", -model.classifier.weight),
    "new parameter": _replace,
    "state dict": lambda model: model.load_state_dict({"classifier.bias": torch.ones(3)}, strict=False),
}


@pytest.mark.parametrize("update", UPDATES)
def test_new_weights_are_used_with_no_compile(pair, update):
    inputs = typed(3, 7)
    with compiled():
        before = pair[0](**inputs).logits
        for each in pair:
            UPDATES[update](each)
        check(pair, **inputs)
        assert not torch.allclose(pair[0](**inputs).logits, before)


def test_a_parameter_is_hashed_only_while_its_data_is_held(pair):
    inputs = typed(3, 7)
    with compiled():
        rows = [each.bert.pooler.dense.weight.data[3] for each in pair]
        for at in range(3):
            check(pair, **inputs)
            for row in rows:
                row[at + 4] += 2
        del rows, row
        check(pair, **inputs)
    assert not data_writes._exposed


def test_dynamo_still_traces_the_data_of_a_parameter(pair):
    weight = pair[0].classifier.weight
    x = torch.ones(weight.shape[1])
    assert torch.equal(torch.compile(lambda x: weight.data @ x, backend="eager", fullgraph=True)(x), weight @ x)


CHANGES = {
    "attribute": lambda model: setattr(model.bert.embeddings.LayerNorm, "eps", 0.5),
    "new attribute": lambda model: setattr(model.classifier, "forward", torch.tanh),
    "config": lambda model: setattr(model.config, "is_decoder", True),
    "module": lambda model: setattr(model, "dropout", torch.nn.Tanh()),
    "new layer": lambda model: model.bert.encoder.layer.append(model.bert.encoder.layer[0]),
    "fewer layers": lambda model: model.bert.encoder.layer.pop(0),
    "dtype": lambda model: model.double(),
    "tied weights": lambda model: setattr(model.bert.pooler.dense, "bias", model.bert.embeddings.LayerNorm.bias),
    "unsaved buffer": lambda model: model.bert.embeddings.position_ids.zero_(),
    "vocabulary": lambda model: model.resize_token_embeddings(200, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_new_weights_cannot_make_good_is_seen(change):
    model = tiny(CLASSIFIER)
    before = Snapshot(model)
    model.train().eval()
    assert before.is_current()
    assert Snapshot(model).structure == before.structure
    CHANGES[change](model)
    assert not before.is_current()
    assert Snapshot(model).structure != before.structure


def test_hooks_see_each_call(pair):
    inputs = typed(3, 7)
    with torch.no_grad():
        expected = pair[1](**inputs).logits
        with pair[0].classifier.register_forward_hook(lambda *call: call[2] + 1), reported("forward hook"):
            assert_same(pair[0](**inputs).logits, expected + 1)
        seen = []
        with torch.nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call[0])), reported("hook"):
            pair[0](**inputs)
        assert pair[0].classifier in seen
    with pair[0].register_forward_hook(lambda *call: call[2].logits), compiled():
        assert_same(pair[0](**inputs), expected)


@pytest.mark.slow
def test_a_hook_that_is_there_at_first_and_wrappers_that_come_later_are_not_compiled_in():
    model, eager = tiny(CLASSIFIER), tiny(CLASSIFIER)
    with model.classifier.register_forward_hook(lambda *call: call[2] + 1), reported("forward hook"):
        optimize(model)
    for each in (model, eager):
        each.forward = lambda inner=each.forward, **inputs: inner(**inputs).logits * 2
    with compiled(compiles=1):
        check((model, eager), **typed(3, 7))


@pytest.mark.slow
def test_new_weights_reach_a_patched_layer():
    pair = tiny(CLASSIFIER), tiny(CLASSIFIER)
    for each in pair:
        each.classifier.forward = lambda states, inner=each.classifier.forward: inner(states) * 2
    optimize(pair[0])
    with compiled(compiles=1):
        check(pair, **typed(3, 7))
        for each in pair:
            each.classifier.weight.neg_()
        check(pair, **typed(3, 7))


def test_saving_and_copies(tmp_path):
    # Not the shared one, since transformers cannot pickle a model that has been asked for attentions.
    model, eager = with_twin(tiny(CLASSIFIER))
    inputs = typed(3, 7)
    model.save_pretrained(tmp_path)
    with compiled():
        check((model, type(model).from_pretrained(tmp_path)), **inputs)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    with compiled(compiles=1):
        copied.classifier.bias += 1
        assert_same(copied(**inputs).logits, eager(**inputs).logits + 1)
        check((model, eager), **inputs)


def test_other_tracers_see_the_model_itself(pair):
    inputs = typed(3, 7)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without Fusewright")
        check((torch.compile(pair[0], backend="eager", fullgraph=True), pair[1]), **inputs)
        check((fusewright.compile(pair[0], (), inputs), pair[1]), **inputs)


@pytest.mark.slow
def test_a_changed_model_is_compiled_again(monkeypatch):
    pair = with_twin(tiny(CLASSIFIER))
    inputs = typed(3, 7)
    with compiled(compiles=1):
        for each in pair:
            each.bert.embeddings.LayerNorm.eps = 0.5
            each.config.return_dict = False
        check(pair, **inputs)
    adapted = []
    for each in pair:
        torch.manual_seed(1)
        adapted.append(peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False)).eval())
    with compiled(compiles=1):
        check(adapted, **inputs)
    monkeypatch.setattr(replacement, "MOST_CHANGES", 2)
    with adapted[0].disable_adapter(), adapted[1].disable_adapter(), reported("changed more than"), torch.no_grad():
        check(adapted, **inputs)


@pytest.mark.slow
def test_autocast_and_dtypes_are_followed():
    model, eager = with_twin(tiny(CLASSIFIER))
    inputs = typed(3, 7)
    with compiled(compiles=2):
        check((model, eager), **inputs)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(model(**inputs).logits, eager(**inputs).logits, atol=0.1, rtol=0.1)
        check((model, eager), **inputs)
        torch.testing.assert_close(model.half()(**inputs).logits, eager.half()(**inputs).logits, atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_optimize_again_replaces_the_first():
    model, eager = with_twin(tiny(CLASSIFIER), quantize="int8")
    inputs = typed(8, 9)
    with compiled():
        error = (model(**inputs).logits - eager(**inputs).logits).norm() / eager(**inputs).logits.norm()
    assert 1e-4 < error < 0.1
    optimize(model)
    with compiled():
        check((model, eager), **inputs)


def test_eager_calls_on_other_threads_and_a_compile_do_not_spoil_each_other(pair):
    inputs = typed(2, 7)
    with torch.no_grad():
        expected = {name: pair[1](**inputs, **{name: True}) for name in ("output_attentions", "output_hidden_states")}

    @torch.no_grad()
    def call(name):
        assert_same(pair[0](**inputs, **{name: True}), expected[name])

    with reported("attentions"), ThreadPoolExecutor(3) as pool:
        compiling = [pool.submit(call, "output_hidden_states") for _ in range(2)]
        while not all(each.done() for each in compiling):
            pool.submit(call, "output_attentions").result()
        assert [each.result() for each in compiling] == [None, None]


def test_a_model_that_cannot_be_captured_is_reported():
    class Branching(transformers.BertModel):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids if input_ids.sum() > 0 else -input_ids, attention_mask)

    pair = [Branching(tiny("BertModel").config).eval() for _ in range(2)]
    pair[1].load_state_dict(pair[0].state_dict())
    with reported("compiling it failed"), torch.no_grad():
        optimize(pair[0])
        check(pair, **batch(2, 5))


def test_what_is_refused(pair):
    with pytest.raises(TypeError, match=r"not Linear; use fusewright\.compile"):
        optimize(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="the pipeline's `model`"):
        optimize(transformers.pipeline("text-classification", model=pair[1], tokenizer=tokenizer()))
    with pytest.raises(fusewright.FusewrightError, match="unknown format"):
        optimize(pair[1], quantize="int3")
    assert "forward" not in vars(pair[1])


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel", "MPNetModel", "DistilBertModel"])
@torch.no_grad()
def test_the_limit_of_tokens_is_the_models_own(name):
    model = tiny(name)
    longest = sizes.most_tokens(model)
    model(torch.full((1, longest), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, longest + 1), 5))


def test_n_positions_is_a_limit_only_where_the_model_reads_it():
    t5 = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, n_positions=16)
    assert sizes.most_tokens(transformers.T5Model(t5)) is None
    gpt2 = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=16)
    assert sizes.most_tokens(transformers.GPT2Model(gpt2)) == 16


def test_importing_optimize_needs_no_extra():
    code = "import sys; from fusewright.hub import optimize; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
