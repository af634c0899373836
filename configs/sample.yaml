# The model's own distribution, untouched. A base for any filter: -p sample,typical_p=0.9
strategy: sample
description: Sample from the whole distribution
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
