# DoLa: prefer the tokens whose probability grows between an earlier layer and the last.
strategy: greedy
description: Contrast the last layer with an earlier one
dola_layers: high        # or low, or a list such as [4, 8]
repetition_penalty: 1.2  # the contrast repeats itself without one
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "What is the longest river in Africa?"
