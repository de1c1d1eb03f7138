"""Tiny models with random weights, whose tokens are bytes: so most characters of an answer span several."""

import pytest
import torch
import transformers
from server.harness import running
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from fusewright.hub import tasks

SPECIAL = ["<|end|>", "<|start|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def _saved(folder, model_class, config, template=None, marks=None):
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = marks
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    return folder


def _encoder(folder, model_class):
    config = transformers.BertConfig(**SIZES, num_attention_heads=2, num_labels=1, initializer_range=0.3)
    special = [(token, number) for number, token in enumerate(SPECIAL)]
    marks = processors.TemplateProcessing("<|start|> $A <|end|>", "<|start|> $A <|end|> $B <|end|>", special)
    return _saved(folder, model_class, config, marks=marks)


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    config = transformers.LlamaConfig(
        **SIZES, num_attention_heads=2, initializer_range=0.3, bos_token_id=1, eos_token_id=0
    )
    return _saved(tmp_path_factory.mktemp("chat"), transformers.LlamaForCausalLM, config, TEMPLATE)


@pytest.fixture(scope="session")
def embedding_folder(tmp_path_factory):
    return _encoder(tmp_path_factory.mktemp("embedding"), transformers.BertModel)


@pytest.fixture(scope="session")
def reranking_folder(tmp_path_factory):
    return _encoder(tmp_path_factory.mktemp("reranking"), transformers.BertForSequenceClassification)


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


@pytest.fixture(scope="session")
def embedding_task(embedding_folder):
    task = tasks.load(embedding_folder)
    yield task
    task.close()


@pytest.fixture(scope="module")
def site(chat_task):
    with running(chat_task) as site:
        yield site
