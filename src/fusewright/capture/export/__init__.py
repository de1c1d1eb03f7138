"""Tracing for a `Program`: of the model's Python by `torch.export`, and of that graph for each version."""
