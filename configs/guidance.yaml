# Classifier-free guidance: the model also reads the output after another prompt, and the prediction moves away from that.
strategy: greedy
description: Lean towards what sets the prompt apart from a bland one
guidance_scale: 1.5  # 1 is off; above about 3, text tends to break down
negative_prompt: "Say something."  # what to steer away from; a prompt file may give each prompt its own
plausibility: 0.05  # only tokens that the model itself finds likely enough
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Describe the sea like a pirate."
