"""The host IR with its passes, verifier, interpreter and native compiler."""
