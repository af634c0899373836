# Search for a likely whole, not a likely next token. Suits translation and summaries; bland for open-ended text.
strategy: beam
description: Keep the 4 best partial outputs at every step
num_beams: 4         # -n returns up to this many, best first
length_penalty: 1.0  # 1 ranks by mean log-probability; 0 by the sum, which favours short outputs
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
