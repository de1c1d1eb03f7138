"""PyTorch's operator samples and many architectures, compared with eager: `python -m conformance` in tests/."""
