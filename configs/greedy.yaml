# Greedy decoding always takes the likeliest token. It is deterministic, and long outputs tend to loop.
strategy: greedy
description: The likeliest token at every step
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
