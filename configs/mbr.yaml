# Minimum Bayes risk decoding keeps the sample that is most similar to the others. It suits translation.
# It needs the optional dependencies in the `metrics` extra.
strategy: sample
description: Of 16 samples, the one most like the rest
epsilon_cutoff: 0.02
num_return_sequences: 16
select: mbr  # Similarity is measured with chrF.
keep: 1
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Why do cats purr?"
