# Tune when the model stops apart from how it writes. The special token is the model's EOS;
# with special_token: "." or "\n" the same keys tune the length of sentences or lines.
strategy: stratified
description: Sample carefully, but stop sooner
first_temperature: 5.5   # above 1 lifts a small chance of stopping towards even odds; below 1 writes on
second_temperature: 0.7  # for all the other tokens
top_p: 0.9               # among the other tokens; never changes the chance of stopping
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
