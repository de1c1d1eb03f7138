"""Whole models for the GPU benchmark, as people run them there: in large batches, under bfloat16 autocast.

They come from configs, with random weights. Transformers keep their real widths but few layers, which all run the same
kernels, so that Inductor compiles them within the run's time.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

LAYERS = 4
# A contender may be this many times as far from float32 as eager is under the same autocast.
ERROR_RATIO = 2
_NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


class Workload(NamedTuple):
    model: nn.Module
    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor


def _model(head, model_type, **sizes):
    # Imported late: it takes seconds.
    import transformers

    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **_NO_DROPOUT.get(model_type, {}), **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def _text(head, model_type, batch, length, **sizes):
    model = _model(head, model_type, num_hidden_layers=LAYERS, **sizes)
    model.loss_type = f"For{head}"  # GPT-2 logs a warning without it, which breaks the graph
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return Workload(model, {"input_ids": tokens}, tokens.clone())


def _images(model_type, batch, **sizes):
    model = _model("ImageClassification", model_type, num_labels=1000, **sizes)
    return Workload(model, {"pixel_values": torch.randn(batch, 3, 224, 224)}, torch.randint(1000, (batch,)))


_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
MODELS: dict[str, Callable[[], Workload]] = {
    "bert": partial(_text, "MaskedLM", "bert", 16, 512),
    "gpt2": partial(_text, "CausalLM", "gpt2", 4, 1024),
    "llama": partial(_text, "CausalLM", "llama", 2, 2048, **_LLAMA),
    "vit": partial(_images, "vit", 64, num_hidden_layers=LAYERS),
    "resnet": partial(_images, "resnet", 64, depths=[2, 2, 2, 2]),
}
CASES = [f"{name}/{mode}" for name in MODELS for mode in ("inference", "training")]


def _infer(run, workload, *, autocasts=True):
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
        return [run(**workload.inputs).logits]


def _train(run, workload, *, autocasts=True):
    with torch.enable_grad():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            loss = run(**workload.inputs, labels=workload.labels).loss
        return torch.autograd.grad(loss, list(workload.model.parameters()))


def _distance(tensors, exact):
    return sum((got - wanted).square().sum() for got, wanted in zip(tensors, exact, strict=True)).sqrt().item()


def checked_calls(case, contenders, device):
    """A call for each contender, compiled, whose logits or gradients are about as close to float32 as eager's."""
    name, _, mode = case.partition("/")
    with torch.device(device):
        workload = MODELS[name]()
    model = workload.model.train(mode == "training")
    step = _train if mode == "training" else _infer
    exact = step(model, workload, autocasts=False)
    allowed = ERROR_RATIO * _distance(step(model, workload), exact)
    torch.cuda.empty_cache()
    calls = {}
    for contender in contenders:
        run = model if contender == "eager" else torch.compile(model, backend=contender, dynamic=False)
        calls[contender] = partial(step, run, workload)
        error = _distance(calls[contender](), exact)
        if not error <= allowed:
            raise AssertionError(f"{contender} is {error:.3g} from float32 on {case}, and {allowed:.3g} is allowed")
    return calls
