"""Has convolutions multiply bytes. `rewrite.py` puts the `operators.py` into a graph, and `rules.py` lowers them."""
