"""Pure functions that produce diagnoses. Nothing here reads a file or a clock."""
