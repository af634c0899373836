"""Constrained decoding with llguidance. `stages/constraint.py` is the stage that uses it."""
