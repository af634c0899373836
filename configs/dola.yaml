# DoLa prefers tokens whose probability grows between an earlier layer and the last.
strategy: greedy
description: Contrast the last layer with an earlier one
dola_layers: high        # The earlier layers to choose from: high, low, or a list such as [4, 8].
repetition_penalty: 1.2  # Without this penalty, DoLa's output tends to repeat itself.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "What is the longest river in Africa?"
