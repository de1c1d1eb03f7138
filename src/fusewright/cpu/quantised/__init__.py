"""Products with quantised weights, and the rounding of their activations. `ir/quantised.py` draws the formats."""
