"""The stored tree, its budget, and the one loop that runs the model."""
