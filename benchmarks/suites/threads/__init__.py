"""The parts of the `scaling` suite: timing a call's shares on one core, and playing them on many."""
