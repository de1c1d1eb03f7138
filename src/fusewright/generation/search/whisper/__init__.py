"""Whisper's own `generate`: a prompt of control tokens, timestamps, and audio that is read a window at a time."""
