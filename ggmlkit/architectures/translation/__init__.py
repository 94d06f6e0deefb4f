"""Reading each family's tables in both directions: one module for each format that holds many families."""
