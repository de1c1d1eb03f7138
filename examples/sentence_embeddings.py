"""Sentence embeddings from a hub model: compiled once for any batch and length, and served from a thread pool.

pip install 'transformers>=5'
python examples/sentence_embeddings.py "How do I make my model faster?"
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import fusewright

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256
REQUESTS = [
    ["A compiler fuses operations so that a network runs in less time.", "The soup needs more salt."],
    ["Penguins cannot fly."],
    ["The train to the coast leaves at nine.", "She sold her old bicycle.", "It rained for the whole of March."],
]


class Embedder(torch.nn.Module):
    """The pooling is part of the model, so it is compiled too."""

    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1), dim=-1)


def main():
    parser = argparse.ArgumentParser(description="Ranks some sentences by how close they are to a query.")
    parser.add_argument("query", nargs="?", default="How do I make my model faster?")
    query = parser.parse_args().query
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = Embedder().eval()

    def tokenize(sentences):
        batch = tokenizer(sentences, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    # Once, at build time. One thread per call suits a server, whose requests already run side by side.
    sizes = {0: Dim("batch"), 1: Dim("length", min=2, max=MOST_TOKENS)}
    compiled = fusewright.compile(model, tokenize(REQUESTS[0]), dynamic_shapes=(sizes, sizes), threads=1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "embedder.fw"
        compiled.save(path)
        # In the server, which needs none of the model's code.
        program = fusewright.load(path)

    batches = [tokenize(sentences) for sentences in [[query], *REQUESTS]]
    with ThreadPoolExecutor(4) as pool:
        embeddings = torch.cat(list(pool.map(lambda batch: program(*batch), batches)))

    with torch.no_grad():
        torch.testing.assert_close(embeddings, torch.cat([model(*batch) for batch in batches]))
    sentences = [sentence for request in REQUESTS for sentence in request]
    for score, sentence in sorted(zip((embeddings[1:] @ embeddings[0]).tolist(), sentences, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
