# Classification scores each choice as a continuation of the prompt, and outputs the likeliest. Nothing is generated,
# so the output is always one of the choices, and its record has the probability of each.
strategy: classify
description: Score each of the choices, and take the likeliest
choice_length: none  # With tokens or characters, each log-probability is divided by its choice's length.

# This prompt and its choices are an example. For your own prompts, set `choices`, or give each prompt its own.
prompt: "Why do cats purr?"
choices: ["Cats purr when they are content.", "Cats purr to catch mice.", "Cats purr to stay dry."]
