# Top-k samples from a fixed number of the likeliest tokens, however confident the model is.
strategy: top_k
description: Sample among the 40 likeliest tokens
top_k: 40
temperature: 1.0  # Below 1 is more focused, and above 1 is more random.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
