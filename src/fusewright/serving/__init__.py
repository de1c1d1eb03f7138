"""The static runtime: programs that are captured once, compiled, called without Dynamo, and saved."""
