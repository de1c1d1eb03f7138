"""Memory safety: what is proved of each access, and what is left for the host to check."""
