schema: 1
prompts: [q.csv]
field: {prompt: q, reference: a}
model: tiny
template: {plain: "{prompt}", framed: "w9 {prompt}"}
profile:
  - greedy
  - top_p,top_p=0.5|0.9
  - {extends: sample, name: mine, min_p: 0.1}
grid: {temperature: [0.7, 1.3]}
set: {repetition_penalty: 1.1}
n: 2
max_new_tokens: 2
grade: exact
metrics: [accuracy, entropy]
seed: 1
