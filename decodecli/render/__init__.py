"""Records to tables, text, JSON and CSV."""
