"""Which loops share a kernel, and why not."""
