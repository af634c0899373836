# Speculative decoding drafts several tokens, and verifies them in one forward pass.
# The output is the same as greedy's, and comes sooner when the acceptance rate is high.
strategy: greedy
description: Greedy, with drafts looked up in the text so far
prompt_lookup_num_tokens: 10  # Drafts are copied from earlier text, which helps in editing and quoting.
# To draft with a smaller model of the same family, replace the line above with these two:
# draft_model: HuggingFaceTB/SmolLM2-135M-Instruct
# num_draft_tokens: 3
max_new_tokens: 64

# This prompt is used only when you give none.
prompt: "Repeat this exactly: The ferry leaves the north pier at seven, and calls at both islands before it turns for home."
