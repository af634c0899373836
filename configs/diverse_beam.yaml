# The outputs of plain beam search often differ only in their last word. Diverse beam search splits the beams
# into groups, and each group avoids the tokens that earlier groups chose at the same step.
strategy: beam
description: Beam search in 4 groups that avoid each other
num_beams: 4
num_beam_groups: 4      # This must divide num_beams.
diversity_penalty: 2.0  # This is subtracted from a token's score for each earlier beam that chose it.
num_return_sequences: 4
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
