# Deterministic like greedy, but avoids tokens whose hidden state resembles an earlier one's.
strategy: contrastive
description: Likely tokens that are unlike the text so far
top_k: 4            # candidates at each step
penalty_alpha: 0.6  # 0 is greedy; 1 ignores probability
hidden_layer: -1    # the last, as in the paper; 0 (the embeddings) repeats less on GPT-2 small
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
