"""Runners run forward passes, and own the KV cache."""
