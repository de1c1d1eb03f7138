"""Convolutions that are bound by memory and not by multiplies: depthwise ones, and chains of them on strips of rows."""
