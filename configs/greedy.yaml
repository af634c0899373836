# Always the likeliest token. The same prompt gives the same output, and long outputs tend to loop.
strategy: greedy
description: The likeliest token at every step
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
