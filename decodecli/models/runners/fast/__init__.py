"""The fast runner: our own forward pass for common model families, on the CPU kernel or on torch."""
