"""Logs, dumps and reports."""
