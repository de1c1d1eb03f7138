"""Models whose work changes with the length: refused where a call could reach the change, and right where none can."""

import pytest
import torch
import transformers
from generation.tiny_models import tiny_model
from test_generator import CONFIGS, WORDS, make_model, prompt_of

from fusewright import FusewrightError
from fusewright.generation import Generator

SWITCH = 12
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONG = {
    **{"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": SWITCH},
    **{"short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
}


def llama(**changes):
    return make_model("llama", num_hidden_layers=1, **changes)


def gemma(rope, **changes):
    return make_model("gemma3_text", rope_parameters={"sliding_attention": PLAIN, "full_attention": rope}, **changes)


def gemma_with_vision():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=gemma(dict(LONG)).config.to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


RESCALING = {
    "phi3": lambda: make_model(
        "phi3", **CONFIGS["llama"], rope_parameters=dict(LONG), original_max_position_embeddings=SWITCH
    ),
    "llama-longrope": lambda: llama(rope_parameters=dict(LONG)),
    "llama-dynamic": lambda: llama(rope_parameters=dict(DYNAMIC), max_position_embeddings=SWITCH),
    "one-layer-type-longrope": lambda: gemma(dict(LONG)),
    "one-layer-type-dynamic": lambda: gemma(dict(DYNAMIC), max_position_embeddings=SWITCH),
    "nested-config": gemma_with_vision,
}


@pytest.mark.parametrize(
    "kind", ["phi3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("llama-longrope", "nested-config"))]
)
def test_long_rope_gives_the_logits_of_transformers_on_both_sides_of_its_switch(kind):
    model, text = RESCALING[kind](), prompt_of(SWITCH + 3, 2)
    generator = Generator.compile(model, max_length=3 * SWITCH, batch_size=2)
    mask = torch.ones_like(text)
    mask[1, :9] = 0
    options = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    # They have a common start, whose keys differ on the two sides.
    calls = [{"input_ids": text[:1, :length]} for length in (3, SWITCH + 1, SWITCH - 3, SWITCH)]
    # In this one the longer row ends at once, and the other must still switch when that one would have.
    short = {"input_ids": text[:, 5:], "attention_mask": mask[:, 5:]}
    short["eos_token_id"] = int(model.generate(**short, max_new_tokens=1, do_sample=False)[0, -1])
    for call in [*calls, {"input_ids": text, "attention_mask": mask}]:
        got, wanted = generator.generate(**call, **options), model.generate(**call, **options)
        torch.testing.assert_close(got.logits, wanted.logits, atol=5e-4, rtol=1e-4)
    assert torch.equal(*(each.generate(**short, max_new_tokens=16, do_sample=False) for each in (generator, model)))


@pytest.mark.parametrize("kind", ["llama-dynamic", "one-layer-type-dynamic"])
def test_positions_that_rescale_within_max_length_are_refused(kind):
    with pytest.raises(FusewrightError, match=f"rescales its positions .* over {SWITCH} tokens.*max_length={SWITCH} "):
        Generator.compile(RESCALING[kind](), max_length=SWITCH + 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["phi3", "llama-dynamic", "one-layer-type-dynamic"])
def test_up_to_the_switch_such_a_model_is_right_and_is_left_as_it_was(kind):
    model, prompt, long_text = RESCALING[kind](), prompt_of(4), prompt_of(3 * SWITCH)
    with torch.no_grad():
        before = model(long_text).logits  # which leaves it with the frequencies of a long text
        generator = Generator.compile(model, max_length=SWITCH)
        assert torch.equal(model(long_text).logits, before)
    options = {"max_length": SWITCH, "return_dict_in_generate": True, "output_logits": True}
    got, wanted = generator.generate(prompt, **options), model.generate(prompt, **options)
    torch.testing.assert_close(got.logits, wanted.logits, atol=2e-4, rtol=1e-4)


def test_a_models_own_way_of_rescaling_is_refused():
    def squeezed(_, args, kwargs):
        positions = kwargs["position_ids"]
        return args, kwargs | {"position_ids": positions / ((positions.max() + 1) / SWITCH).clamp(min=1)}

    model = llama()
    model.model.rotary_emb.register_forward_pre_hook(squeezed, with_kwargs=True)
    with pytest.raises(FusewrightError, match="other keys in a text of 24 tokens"):
        Generator.compile(model, max_length=24)


def branching(test):
    """A model that reverses its logits where `test` holds of the rows, the new tokens and all tokens."""

    def hook(_, args, kwargs, result):
        if test(*kwargs["input_ids"].shape, kwargs.get("attention_mask", kwargs["input_ids"]).shape[1]):
            result.logits = result.logits.flip(-1)

    model = llama()
    model.register_forward_hook(hook, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    "test",
    [
        pytest.param(lambda rows, new, length: length > 40, id="past-a-length"),
        pytest.param(lambda rows, new, length: length == 37, id="at-one-length"),
        pytest.param(lambda rows, new, length: length - new > 50, id="long-past"),
        pytest.param(lambda rows, new, length: new > 50, id="long-prompt"),
        pytest.param(lambda rows, new, length: new == 1, id="decoding"),
    ],
)
def test_a_branch_on_a_size_that_a_call_can_have_is_refused(test):
    with pytest.raises(FusewrightError, match=r"depends on a length|other logits"):
        Generator.compile(branching(test), max_length=64, batch_size=3)


@pytest.mark.slow
def test_a_branch_on_a_size_of_one_is_followed():
    model = branching(lambda rows, new, length: length == 1)
    generator = Generator.compile(model, max_length=16, batch_size=3)
    for prompt in (torch.randint(1, WORDS, shape) for shape in [(1, 1), (1, 5), (2, 1), (3, 4)]):
        options = {"attention_mask": torch.ones_like(prompt), "max_length": 9}
        assert torch.equal(generator.generate(prompt, **options), model.generate(prompt, **options, use_cache=False))


@pytest.mark.slow
def test_a_branch_that_no_call_can_reach_is_no_obstacle():
    model, prompt = branching(lambda rows, new, length: length > 16), torch.randint(1, WORDS, (1, 5))
    options = {"attention_mask": torch.ones_like(prompt), "max_length": 16}
    got = Generator.compile(model, max_length=16).generate(prompt, **options)
    assert torch.equal(got, llama().generate(prompt, **options))


def test_a_window_that_only_the_cache_knows_of_is_refused():
    with pytest.raises(FusewrightError, match=r"only 5 tokens when it decodes.*max_length=5 "):
        Generator.compile(tiny_model("causal", "moshi"), max_length=6)
