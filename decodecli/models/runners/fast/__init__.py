"""Our own forward pass for the common families, over a few ops with two back ends."""
