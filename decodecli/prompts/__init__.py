"""Arguments, pipes and files to prompts. Nothing here needs a model."""
