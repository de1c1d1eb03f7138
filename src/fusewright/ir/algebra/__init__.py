"""Sizes and indices as integer polynomials, with their simplification and proofs about their range."""
