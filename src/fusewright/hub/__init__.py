"""From a model's name or object to a task."""
