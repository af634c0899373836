# Min-p's cut-off scales with the top token's probability, so text stays coherent at higher temperatures than with top-p.
strategy: sample
description: Sample among tokens at least a tenth as likely as the best
min_p: 0.1
temperature: 1.2  # This applies before min_p. To apply it last, as llama.cpp does, add `order: [min_p, temperature]`.
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
