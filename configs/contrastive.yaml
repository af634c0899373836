# Contrastive search is deterministic, like greedy decoding.
# It avoids repetition by penalising a token whose hidden state resembles that of an earlier token.
strategy: contrastive
description: Likely tokens that are unlike the text so far
top_k: 4            # The number of candidates at each step.
penalty_alpha: 0.6  # The weight of the penalty. 0 is greedy, and 1 ignores probability.
hidden_layer: -1    # -1 is the last layer, as in the paper. On GPT-2 small, 0 (the embeddings) repeats less.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
