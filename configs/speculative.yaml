# Speculation: guess the next tokens, and check them all in one pass. The output is greedy's, only sooner.
strategy: greedy
description: Greedy, with drafts looked up in the text so far
prompt_lookup_num_tokens: 10  # it pays where the output copies, as in editing and quoting
# For drafts from a smaller model of the same family, use these in place of the line above:
# draft_model: HuggingFaceTB/SmolLM2-135M-Instruct
# num_draft_tokens: 3
max_new_tokens: 64

# Used only when you give no prompt.
prompt: "Repeat this exactly: The ferry leaves the north pier at seven, and calls at both islands before it turns for home."
