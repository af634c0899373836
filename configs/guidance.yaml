# Classifier-free guidance also predicts each token under a negative prompt, and steers away from that prediction.
strategy: greedy
description: Lean towards what sets the prompt apart from a bland one
guidance_scale: 1.5  # 1 is off. Above about 3, the text tends to become incoherent.
negative_prompt: "Say something."  # A prompt file may give each prompt its own negative_prompt.
plausibility: 0.05  # Tokens below this share of the top token's probability are removed.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Describe the sea like a pirate."
