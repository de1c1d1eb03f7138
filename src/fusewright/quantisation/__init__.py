"""The formats of `ir/routines/quantised.py` in plain PyTorch: what they mean, and how a weight gets into one."""
