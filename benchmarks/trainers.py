"""Models to train, with dropout off and data that can be learnt: `TASKS[name]()` builds one, alike every time."""

import torch
from torch import nn

from benchmarks.compilers import BACKENDS
from benchmarks.zoo import TextEncoder

# Dynamo traces the optimizer again once its state exists.
STEPS_TO_COMPILE = 2


class SmallLlama(nn.Module):
    """Four layers of width 384 that learn to count in steps, on 4 sequences of 256 tokens."""

    learning_rate, vocabulary = 1e-3, 4096

    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=self.vocabulary, num_hidden_layers=4, use_cache=False, **sizes)
        self.model = transformers.LlamaForCausalLM(config)

    def batch(self, generator):
        start, step = (torch.randint(1, most, (4, 1), generator=generator) for most in (self.vocabulary, 4))
        return ((start + step * torch.arange(256)) % self.vocabulary,)

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss


class FineTunedLlama(SmallLlama):
    """The same on 8 padded examples of 16 to 256 tokens. The first half of each is a prompt, which has no loss."""

    def batch(self, generator):
        tokens = torch.cat([SmallLlama.batch(self, generator)[0] for _ in range(2)])
        lengths = torch.linspace(256, 16, 8).long()[torch.randperm(8, generator=generator), None]
        positions = torch.arange(256)
        is_real = positions < lengths
        labels = tokens.masked_fill(~is_real | (positions < lengths // 2), -100)
        return tokens * is_real, is_real.long(), labels

    def forward(self, tokens, mask, labels):
        return self.model(input_ids=tokens, attention_mask=mask, labels=labels).loss


class MiniLMClassifier(nn.Module):
    """Pretrained MiniLM-L6 that learns which range 8 padded sentences of up to 128 tokens draw their tokens from."""

    learning_rate, classes = 2e-5, 4

    def __init__(self):
        super().__init__()
        # It stays in evaluation mode, which only turns dropout off.
        self.encoder = TextEncoder("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
        self.head = nn.Linear(self.encoder.model.config.hidden_size, self.classes)

    def batch(self, generator):
        labels = torch.randint(self.classes, (8,), generator=generator)
        tokens = torch.randint(1000, 9000, (8, 128), generator=generator) + 2000 * labels[:, None]
        return tokens, (torch.arange(128) < torch.linspace(128, 64, 8)[:, None]).long(), labels

    def forward(self, tokens, mask, labels):
        return nn.functional.cross_entropy(self.head(self.encoder(tokens, mask)[:, 0]), labels)


def _normalised(convolution):
    """At ReLU's kink a rounding error switches a gradient on or off, so that Inductor's would fail the check."""
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.SiLU())


class SmallSegmenter(nn.Module):
    """Plain, depthwise and transposed layers with batch norm, which learn to label the pixels of 8 64 x 64 images."""

    learning_rate = 1e-3

    def __init__(self):
        super().__init__()
        hidden = [
            nn.Conv2d(3, 32, 3, padding=1, bias=False),
            nn.Conv2d(32, 64, 3, stride=2, padding=1, bias=False),
            nn.Conv2d(64, 64, 3, padding=1, bias=False),
            nn.Conv2d(64, 64, 3, stride=2, padding=1, groups=64, bias=False),
            nn.Conv2d(64, 128, 1, bias=False),
            nn.Conv2d(128, 128, 3, padding=1, groups=128, bias=False),
            nn.Conv2d(128, 128, 3, padding=1, bias=False),
            nn.ConvTranspose2d(128, 64, 4, stride=2, padding=1, bias=False),
            nn.ConvTranspose2d(64, 32, 2, stride=2, bias=False),
        ]
        self.layers = nn.Sequential(*map(_normalised, hidden), nn.Conv2d(32, 3, 1))

    def batch(self, generator):
        images = torch.randn(8, 3, 64, 64, generator=generator)
        return images, (images[:, 0] > 0).long() + (images[:, 1] > 0)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.layers(images), labels)


TASKS = {"llama": SmallLlama, "minilm": MiniLMClassifier, "cnn": SmallSegmenter}


class Trainer:
    """A model and its AdamW, both compiled by the contender. Trainers of one task and seed see the same batches."""

    def __init__(self, contender, model_class, seed=0):
        torch.manual_seed(seed)
        self.model, self._generator = model_class(), torch.Generator().manual_seed(seed)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), self.model.learning_rate)
        self._loss, self._update = self.model, self._optimizer.step
        if contender != "eager":
            backend, _ = BACKENDS[contender]
            self._loss = torch.compile(self.model, backend=backend, fullgraph=True, dynamic=False)
            self._update = torch.compile(self._optimizer.step, backend=backend, dynamic=False)

    @torch.enable_grad()
    def step(self):
        """Trains on the next batch and returns its loss. The gradients stay until the next step."""
        self._optimizer.zero_grad()
        loss = self._loss(*self.model.batch(self._generator))
        loss.backward()
        self._update()
        return loss.detach()
