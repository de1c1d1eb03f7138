"""Chooses the tokens of one call of `generate`. It knows the model only by the logits that it asks for."""
