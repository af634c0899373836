"""Decoding strategies, one in each file. `profiles/catalog.py` finds every `Strategy` that is defined here."""
