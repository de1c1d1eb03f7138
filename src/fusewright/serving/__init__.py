"""Binds a plan and its weights to CPython: programs that are called without Dynamo, saved and loaded."""
