"""The formats of `ir/quantised.py` on real tensors, in plain PyTorch: what they mean, and how a weight gets into one."""
