"""Beam search and beam sampling, with the results of transformers.

At each step a prompt's beams, each with each next token, are ranked by their sums of log-probabilities. Of the best few
*candidates*, one that stops and is among the first `num_beams` is a finished *hypothesis*, and the best of the others
are the next beams. Scores are float32 and are rounded where transformers rounds them, so that the ranks are the same.
"""
