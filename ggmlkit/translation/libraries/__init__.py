"""Folders for other libraries to run: mlx-lm's, and compressed-tensors' for vLLM."""
