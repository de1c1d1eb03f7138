"""Makes a step of a transformers model. This is the only part of generation that imports transformers."""
