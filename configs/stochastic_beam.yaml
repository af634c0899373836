# Sampling without replacement: the outputs are all different, and the first is an ordinary sample.
strategy: stochastic_beam
description: Sample 4 different sequences
num_return_sequences: 4  # also the beam's width
temperature: 0.7
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
