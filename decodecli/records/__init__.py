"""What decoding leaves behind, and reading it back."""
