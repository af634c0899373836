# Plain beams tend to differ in their last word only. Here each group avoids what earlier groups chose at the same step.
strategy: beam
description: Beam search in 4 groups that avoid each other
num_beams: 4
num_beam_groups: 4      # must divide num_beams
diversity_penalty: 2.0  # subtracted for each earlier beam that took the token
num_return_sequences: 4
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
