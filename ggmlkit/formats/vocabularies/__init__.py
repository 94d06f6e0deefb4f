"""Tokenizer files: reading each kind, finding the one that belongs to a model, and writing them."""
