"""Text and profiles in, records out."""
