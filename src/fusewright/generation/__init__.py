"""Text generation with a transformers model, compiled ahead.

    generator = Generator.compile(model, quantize="int8")
    tokens = generator.generate(input_ids, max_new_tokens=100)

Only `Generator.compile` needs transformers.
"""

from fusewright.generation.generator import Generator

__all__ = ["Generator"]
