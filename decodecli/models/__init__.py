"""Finding and loading models: files, tokenizers, devices and runners. Start with loading.py."""
