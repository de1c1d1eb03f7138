"""Runs the searches of all callers as one batch, on a cache in blocks."""
