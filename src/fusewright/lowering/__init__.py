"""Lowers ATen graphs to the loop IR, by a table of rules."""
