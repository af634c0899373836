# Top-p, top-k and min-p at equal entropy. docs/study.md says where to get the prompts, and what comes out.
#   decode sweep --study docs/wikitext.yaml --prompts wikitext_prompts.jsonl -o runs.jsonl --report samplers.svg
model: openai-community/gpt2
revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
limit: 100
profile: [top_p, top_k, "min_p,temperature=1.0"]
match: {entropy: [1, 2, 3]}
num_return_sequences: 2
max_new_tokens: 64
seed: 0
judge: HuggingFaceTB/SmolLM2-135M-Instruct
cut_references: true
metrics: [entropy, diversity, coherence, self_bleu]
x: diversity
y: coherence
