"""The generic runner: any transformers model, run through its own forward pass."""
