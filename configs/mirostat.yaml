# Mirostat adjusts its cut-off after every token, to keep long outputs from drifting into repetition or nonsense.
strategy: mirostat
description: Hold the mean surprise at 3 bits a token
mirostat_tau: 3.0  # The target surprisal, in bits per token.
mirostat_eta: 0.1  # The learning rate, which sets how quickly the cut-off adjusts.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
