"""Attention and its gradients, in tiles that never store the scores."""
