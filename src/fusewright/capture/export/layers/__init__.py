"""Traces layers that are alike once: `cuts.py` finds them, and `stamping.py` repeats what one of them became."""
