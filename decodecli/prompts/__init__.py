"""Turning arguments, pipes and files into prompts. Nothing here needs a model."""
