"""Strategies, stages, and what they are written against. Selection runs on the host, in NumPy."""
