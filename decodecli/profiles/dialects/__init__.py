"""Other engines' settings to profiles and back.

Each engine has a file, with `from_profile` and, if its settings can be imported, `to_profile`.
"""
