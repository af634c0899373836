"""Profiles: reading settings from files and flags, merging them, and validating them."""
