"""A model's name to its files, its tokenizer and a device."""
