"""Text generation with Hugging Face's `generate`, on a compiled forward pass.

pip install transformers
python examples/generate_text.py "Why is the sky blue?"
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    parser = argparse.ArgumentParser(description="Answers a question in eager and then compiled, and times both.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--cache", choices=["dynamic", "static"], default="dynamic")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")

    def generate(label):
        start = time.perf_counter()
        tokens = model.generate(
            **prompt, max_new_tokens=options.tokens, do_sample=False, cache_implementation=options.cache
        )[0, prompt["input_ids"].shape[1] :]
        print(f"{label}: {len(tokens) / (time.perf_counter() - start):.1f} tokens per second")
        return tokens

    expected = generate("Eager")
    model.forward = torch.compile(model.forward, backend="fusewright", options={"freeze": True})
    generate("While compiling")
    tokens = generate("Compiled")
    assert torch.equal(tokens, expected), "the compiled model chose other tokens"
    print(f"\n{tokenizer.decode(tokens, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
