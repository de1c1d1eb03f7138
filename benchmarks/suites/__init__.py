"""A module per suite. Each has `CONTENDERS` and a `run(settings, report)`."""
