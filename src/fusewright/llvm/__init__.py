"""A typed builder for LLVM text, CPU targets, assembling and linking. It knows nothing of tensors."""
