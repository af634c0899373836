# Contrastive decoding: prefer the tokens that a model likes more than a smaller one does.
# It is not contrastive search, which is the profile `contrastive`.
strategy: greedy
description: Prefer what GPT-2 likes more than DistilGPT2 does
model: openai-community/gpt2
amateur_model: distilbert/distilgpt2  # with another model, name a smaller one of its family
guidance_scale: 1.5
plausibility: 0.1  # without it, a token that both find absurd can win
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "The lighthouse keeper wrote"
