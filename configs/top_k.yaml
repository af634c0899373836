# Draw among a fixed number of the likeliest tokens, however sure or unsure the model is.
strategy: top_k
description: Sample among the 40 likeliest tokens
top_k: 40
temperature: 1.0  # below 1 is safer, above 1 wilder
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
