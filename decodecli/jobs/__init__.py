"""Long jobs: resuming, and spreading prompts over Ray."""
