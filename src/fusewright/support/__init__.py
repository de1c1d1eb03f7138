"""What every part uses: errors, options, the trace log, the disk cache and PyTorch's private names."""
