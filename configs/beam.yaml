# Beam search looks for a likely sequence, rather than a likely next token.
# It suits translation and summaries, but its open-ended text is bland.
strategy: beam
description: Keep the 4 best partial outputs at every step
num_beams: 4         # With -n, you can get up to this many outputs, best first.
length_penalty: 1.0  # 1 ranks outputs by mean log-probability. 0 ranks by the sum, which favours short ones.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
