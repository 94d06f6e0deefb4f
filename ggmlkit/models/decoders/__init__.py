"""Models that predict the next token."""
