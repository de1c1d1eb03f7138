"""Schedules and Triton emission for GPUs, and the running of host programs that use them."""
