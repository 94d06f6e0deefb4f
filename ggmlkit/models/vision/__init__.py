"""The towers that turn pictures into tokens for a language model."""
