extends: top_p
top_k: 20
temperature: 0.8
repetition_penalty: 1.1
logit_bias: {" the": -1.5}
order: [top_k, top_p, temperature]
stop_strings: ["\n"]
prefix: " a"
max_new_tokens: 4
seed: 7
chat: false
