"""A report's metrics. Each is a function of sums over prompts, so the bootstrap is one matrix product."""
