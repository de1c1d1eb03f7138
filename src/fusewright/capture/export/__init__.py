"""Capture by `torch.export`, for a `Program`: its signature, its weights and its graph."""
