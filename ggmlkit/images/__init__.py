"""Pictures: reading them, the sizes that each family gives them, and their patches."""
