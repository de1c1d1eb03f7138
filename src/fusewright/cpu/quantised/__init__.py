"""Products with quantised weights, and the rounding of activations. `ir/routines/quantised.py` draws the formats."""
