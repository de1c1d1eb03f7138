"""Whole tasks: a compiled model with its tokenizer or processor, from a hub name, a folder or an archive.

vectors = load("sentence-transformers/all-MiniLM-L6-v2").embed(["a sentence"])
"""

from fusewright.hub.tasks.registry import load

__all__ = ["load"]
