"""Decoding strategies and stages (logits processors), and the types that they use. All of it runs in NumPy."""
