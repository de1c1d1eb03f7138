"""What a compiled model is, apart from what runs it: its signature, graphs, weights and plan, and their archive."""
