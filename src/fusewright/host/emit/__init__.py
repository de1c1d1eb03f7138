"""The native code that runs launches on a team of threads."""
