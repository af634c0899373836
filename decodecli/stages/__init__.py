"""Logits processors, one in each file. `profiles/catalog.py` finds every `Stage` that is defined here."""
