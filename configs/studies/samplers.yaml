# Compares three samplers at equal entropy, which is fairer than at their usual settings. From the project's folder:
#   decode sweep --study configs/studies/samplers.yaml
# Each key is a flag of `decode sweep`, and a flag overrides it. Try adding --report table.tex.
model: openai-community/gpt2
prompts: openings.txt  # Paths are relative to this file.
profile:
  - top_p
  - top_k
  - min_p,temperature=1.0  # The shipped min_p has temperature 1.2.
match: {entropy: 2.5}  # Each sampler's own key is solved for, until its mean entropy is 2.5 nats.
num_return_sequences: 4  # Diversity between samples needs several for each prompt.
max_new_tokens: 24
seed: 0
metrics: [self_bleu, entropy, diversity, mean_logprob]  # The first one ranks the samplers.
