"""Compiles a host program to a CPython builtin, so that a call enters native code once."""
