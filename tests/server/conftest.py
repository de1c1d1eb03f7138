"""Tiny models with random weights. The chat model's tokens are bytes, so most characters span several."""

import pytest
import torch
import transformers
from hub.text_models import CHATML
from server.harness import running
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fusewright.hub import tasks

SPECIAL = ["<|im_end|>", "<|im_start|>"]


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[0], chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=len(words), initializer_range=0.3, eos_token_id=0)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_task(chat_folder):
    task = tasks.load(chat_folder)
    yield task
    task.close()


@pytest.fixture(scope="session")
def chat_archive(chat_task, tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "tiny.fw"
    chat_task.save(path)
    return path


@pytest.fixture(scope="module")
def site(chat_task):
    with running(chat_task) as site:
        yield site
