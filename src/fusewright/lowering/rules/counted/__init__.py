"""The ops that count something in their data, which may then be the size of their result."""
