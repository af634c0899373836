# Arithmetic sampling. Each output is an ordinary sample, but together the outputs cover the distribution evenly.
# An average over them therefore varies less than one over independent samples.
strategy: arithmetic
description: 4 samples spread evenly over all sequences
num_return_sequences: 4
temperature: 0.7
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
