"""The step loop and what strategies are written against. Selection runs on the host, in NumPy."""
