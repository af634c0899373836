"""Evaluating many outputs: grading, metrics, confidence intervals, reports and tuning."""
