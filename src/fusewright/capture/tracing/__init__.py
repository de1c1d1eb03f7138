"""Changes to what PyTorch traces, which last only while it traces for Fusewright."""
