"""`quantize=`: finds the weights of an ATen graph's products and lookups, rounds them, and puts them in its place."""
