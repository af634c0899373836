"""GGUF files: finding them, reading them, and building a tokenizer and a runner from what they hold."""
