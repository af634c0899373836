# Each output alone is an ordinary sample, but together they cover the distribution evenly, so means vary less.
strategy: arithmetic
description: 4 samples spread evenly over all sequences
num_return_sequences: 4
temperature: 0.7
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
