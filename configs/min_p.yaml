# The cut follows the model's confidence, so the text holds together at higher temperatures than with top-p.
strategy: sample
description: Sample among tokens at least a tenth as likely as the best
min_p: 0.1
temperature: 1.2  # applied first; order: [min_p, temperature] would put it last, as llama.cpp does
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
