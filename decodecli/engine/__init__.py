"""Continuous batching over a prefix cache. The engine runs the model, and knows nothing about decoding strategies."""
