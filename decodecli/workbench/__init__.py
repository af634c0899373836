"""The Python API: prompts and profiles go in, and records come out. `workbench.py` is its entry point."""
