"""Turning records and reports into tables, text, JSON, CSV, pages and charts."""
