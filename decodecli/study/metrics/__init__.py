"""What a report measures. Every metric is a function of sums over prompts, so a resample is one matrix product."""
