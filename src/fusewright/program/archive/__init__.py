"""The `.fw` format."""
