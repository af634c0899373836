# Minimum Bayes risk: keep the sample that agrees most with the others. Suits translation. Needs the metrics extra.
strategy: sample
description: Of 16 samples, the one most like the rest
epsilon_cutoff: 0.02
num_return_sequences: 16
select: mbr  # by chrF
keep: 1
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Why do cats purr?"
