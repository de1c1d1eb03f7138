"""The suites of the generation engine. Those that run in one process share their compiled Generators."""
