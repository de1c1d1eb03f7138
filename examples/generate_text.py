"""A streaming chat with a small language model. The first run compiles it, and later ones load the archive.

pip install 'transformers>=5'
python examples/generate_text.py                          # type a message; an empty line ends the chat
python examples/generate_text.py "Why is the sky blue?"   # or give the messages here
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from fusewright.generation import Generator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_generator(archive, quantize):
    if archive.exists():
        return Generator.load(archive)
    print(f"Compiling {MODEL} into {archive}, which takes a minute or two.")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generator = Generator.compile(model, max_length=2048, quantize=None if quantize == "float32" else quantize)
    generator.save(archive)
    return generator


def typed_messages():
    try:
        yield from iter(lambda: input("You: "), "")
    except EOFError:
        print()


def main():
    parser = argparse.ArgumentParser(description="Chats with a compiled language model.")
    parser.add_argument("messages", nargs="*")
    parser.add_argument("--quantize", choices=["float32", "bfloat16", "int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    options = parser.parse_args()
    generator = open_generator(Path(f"smollm2-{options.quantize}.fw"), options.quantize)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = []
    for message in options.messages or typed_messages():
        chat.append({"role": "user", "content": message})
        # The whole chat is passed each time. The generator finds that it has read most of it.
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        length = prompt["input_ids"].shape[1]
        start = time.perf_counter()
        if length + options.tokens > generator.max_length:
            raise SystemExit(f"The chat has outgrown the generator's {generator.max_length} tokens.")
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        answer = generator.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)[0, length:]
        print(f"({len(answer) / (time.perf_counter() - start):.0f} tokens per second)\n")
        chat.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})


if __name__ == "__main__":
    main()
