"""Other engines' settings. Each engine's file has `from_profile` to export, and may have `to_profile` to import."""
