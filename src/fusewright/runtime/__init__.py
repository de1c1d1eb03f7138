"""What a compiled program needs while it runs: code, memory and threads."""
