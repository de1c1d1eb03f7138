"""Generators that format version 2 stored. The `version2*` files must never be made anew.

`version2.fw` and `version2.pickle` hold a Llama of one layer. `version2_batched.fw` holds the model of `gemma`, with
other weights, for three rows.
"""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from built import built
from helpers import run_python
from typer.testing import CliRunner

from fusewright.cli.main import app
from fusewright.generation import Generator
from fusewright.generation.migration import migrated_model
from fusewright.program.archive.stored_model import read_model
from fusewright.program.model import Case
from fusewright.serving import files

FOLDER = Path(__file__).parent
WORDS = 24
PROMPT = [[5, 9, 2]]
WRITTEN = [[5, 9, 2, 21, 6, 13, 0, 6, 18, 7, 4]]  # by transformers, for the Llama


@pytest.fixture(scope="module")
def llama():
    return Generator.load(FOLDER / "version2.fw")


@pytest.fixture(scope="module")
def gemma():
    """It has a sliding layer and eager attention."""
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": WORDS}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "sliding_window": 5}
    others = {"bos_token_id": None, "eos_token_id": None, "initializer_range": 0.5, "tie_word_embeddings": False}
    config = transformers.Gemma2Config(**sizes, **attention, **others)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = Generator.load(FOLDER / "version2_batched.fw", trust=True)
    generator.load_state_dict(model.state_dict())
    return model, generator


def test_a_released_file_writes_what_its_model_did_without_transformers():
    source = f"""
import pickle, sys, torch
sys.modules["transformers"] = None
from fusewright.generation import Generator
with open({str(FOLDER / "version2.pickle")!r}, "rb") as file:
    for generator in (Generator.load({str(FOLDER / "version2.fw")!r}), pickle.load(file)):
        print(generator.generate(torch.tensor({PROMPT})).tolist())
"""
    assert run_python(source).stdout == f"{WRITTEN}\n" * 2


def test_it_is_stored_again_in_the_present_form_and_stays_a_strangers(llama, tmp_path):
    llama.save(tmp_path / "again.fw")
    again = Generator.load(tmp_path / "again.fw"), Generator.load(tmp_path / "again.fw", recompile=True)
    for generator in (*again, pickle.loads(pickle.dumps(llama))):
        assert generator.generate(torch.tensor(PROMPT)).tolist() == WRITTEN
        assert not generator._instance.model.is_trusted


def test_it_is_built(llama, tmp_path):
    assert built(llama, tmp_path).load().generate(np.array(PROMPT)).tolist() == WRITTEN


def test_the_commands_inspect_and_quantise_it(llama, tmp_path):
    old = str(FOLDER / "version2.fw")
    assert "version 2" in CliRunner().invoke(app, ["inspect", old]).output
    done = CliRunner().invoke(app, ["compile", old, "--quantize", "bfloat16", "-o", str(tmp_path / "small.fw")])
    assert done.exit_code == 0, done.output
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    generators = Generator.load(tmp_path / "small.fw"), llama
    got, wanted = (each.generate(torch.tensor(PROMPT), **options).logits[0] for each in generators)
    assert 0 < (got - wanted).norm() / wanted.norm() < 0.05


def test_a_padded_batch_has_the_logits_of_transformers_beyond_its_window(gemma):
    mask = (torch.arange(11) >= torch.tensor([[0], [10], [4]])).long()
    tokens = torch.randint(1, WORDS, (3, 11)) * mask
    options = {"attention_mask": mask, "max_new_tokens": 29, "return_dict_in_generate": True, "output_logits": True}
    wanted, got = (each.generate(tokens, **options) for each in gemma)
    assert torch.equal(got.sequences, wanted.sequences)
    torch.testing.assert_close(got.logits, wanted.logits, atol=2e-4, rtol=1e-4)
    assert not gemma[1].report.fallbacks


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["drafts", "beams"])
def test_searches_that_are_newer_than_the_file_give_the_tokens_of_transformers(gemma, settings):
    prompt = torch.arange(1, WORDS)[None]  # so that lookup has a draft for each token
    wanted, got = (each.generate(prompt, max_new_tokens=16, **settings) for each in gemma)
    assert torch.equal(got, wanted)


def test_a_graph_that_uses_its_cache_in_another_way_is_refused():
    with files.opened(FOLDER / "version2.fw") as reader:
        model = read_model(reader, is_trusted=True)
    module = model.cases[0].graph
    write = module.graph.find_nodes(op="call_function", target=torch.ops.aten.index_copy_.default)[0]
    write.update_arg(1, 1)
    with pytest.raises(ValueError, match="does not use its cache as one"):
        migrated_model(replace(model, cases=[Case.of(module)]))
    with files.opened(FOLDER.parent / "serving" / "version2.fw") as reader, pytest.raises(ValueError, match="not the"):
        migrated_model(read_model(reader, is_trusted=True))
