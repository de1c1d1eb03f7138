"""Decompositions and passes over graphs, which both ways of capturing share."""
