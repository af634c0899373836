"""Runners that drive a transformers model through its own forward pass."""
