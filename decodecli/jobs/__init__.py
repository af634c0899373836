"""Long jobs: resuming, running several models, and spreading prompts over Ray."""
