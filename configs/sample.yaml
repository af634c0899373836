# This samples from the model's unchanged distribution. You can add any filter to it, as in -p sample,typical_p=0.9
strategy: sample
description: Sample from the whole distribution
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
