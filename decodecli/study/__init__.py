"""Many prompts and many profiles: finishing an interrupted job, spreading one out, and measuring the results."""
