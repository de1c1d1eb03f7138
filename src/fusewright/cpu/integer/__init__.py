"""Convolutions of bytes by int8 filters. `ir/routines/integer.py` draws their operands."""
