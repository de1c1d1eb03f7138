"""From a file of audio to its transcript: decoding, Whisper's features, and the two kinds of recogniser."""
