"""Fusewright."""
