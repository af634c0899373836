"""Runners turn feeds into logits, and own the cache."""
