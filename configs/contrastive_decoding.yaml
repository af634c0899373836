# Contrastive decoding prefers tokens that the model finds likelier than a smaller "amateur" model does.
# It differs from contrastive search, which is the profile `contrastive`.
strategy: greedy
description: Prefer what GPT-2 likes more than DistilGPT2 does
model: openai-community/gpt2
amateur_model: distilbert/distilgpt2  # If you change the model, name a smaller one of the same family here.
guidance_scale: 1.5
plausibility: 0.1  # Without this cut-off, a token that both models find very unlikely can win.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "The lighthouse keeper wrote"
