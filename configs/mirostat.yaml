# Feedback keeps long outputs from sliding into repetition or into nonsense.
strategy: mirostat
description: Hold the mean surprise at 3 bits a token
mirostat_tau: 3.0  # the target
mirostat_eta: 0.1  # how quickly the cut follows
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
