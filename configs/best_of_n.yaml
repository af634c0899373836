# Sample freely, then keep what the model itself rates highest.
strategy: top_p
description: The likeliest of 8 samples
top_p: 0.9
num_return_sequences: 8
select: mean_logprob  # logprob, the sum, favours short outputs
keep: 1
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
