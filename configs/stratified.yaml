# Stratified sampling first decides whether to take a special token, and otherwise samples among the other tokens.
# The special token is EOS by default, so you can tune the output's length separately from its wording.
# To tune the length of sentences or lines instead, set special_token to "." or "\n".
strategy: stratified
description: Sample words cautiously, and make the ending likelier
first_temperature: 5.5   # Above 1, a small chance of stopping rises towards 50%. Below 1, it falls.
second_temperature: 0.7  # The temperature among the other tokens.
top_p: 0.9               # This filters only the other tokens, so it never changes the chance of stopping.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
