# Best-of-n samples several outputs, and keeps the one that the model finds likeliest.
strategy: top_p
description: The likeliest of 8 samples
top_p: 0.9
num_return_sequences: 8
select: mean_logprob  # The alternative, logprob, ranks by the sum and so favours short outputs.
keep: 1
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
