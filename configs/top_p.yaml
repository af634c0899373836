# Top-p (nucleus) sampling keeps few tokens when the model is confident, and many when it is not.
strategy: top_p
description: Sample among the tokens that hold 90% of the probability
top_p: 0.9
temperature: 1.0  # This applies before top_p.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
