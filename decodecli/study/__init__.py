"""Measuring many outputs: grades, metrics, intervals, and the report that gives a verdict."""
