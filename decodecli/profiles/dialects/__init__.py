"""Other engines' settings to profiles and back. Each engine's file has `to_profile` and `from_profile`."""
