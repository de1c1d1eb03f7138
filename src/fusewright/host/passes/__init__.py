"""Passes over a host program, in the order that `pipeline.py` gives."""
