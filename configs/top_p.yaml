# Nucleus sampling: few tokens are kept where the model is sure, and many where it is not.
strategy: top_p
description: Sample among the tokens that hold 90% of the probability
top_p: 0.9
temperature: 1.0  # applied before top_p
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
