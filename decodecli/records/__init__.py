"""The records of outputs and explanations, and the reading of saved records."""
