"""The formats of `ir/quantised.py` in plain PyTorch: what they mean, and how a weight gets into one."""
