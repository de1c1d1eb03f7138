"""Recognises transformers' own logits processors and stopping criteria among those that a caller gives."""


def is_of_class(given: object, name: str) -> bool:
    """Whether it is exactly of that class of transformers, and so replaces what a setting of `generate` would make.

    A subclass replaces nothing. The test is by name, since a loaded Generator does not import transformers.
    """
    kind = type(given)
    return kind.__name__ == name and kind.__module__.startswith("transformers.generation.")
