"""Schedules and LLVM emission for CPUs."""
