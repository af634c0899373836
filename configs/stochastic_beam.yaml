# Stochastic beam search samples without replacement. The outputs all differ, and the first is an ordinary sample.
strategy: stochastic_beam
description: Sample 4 different sequences
num_return_sequences: 4  # This is also the number of beams.
temperature: 0.7
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
