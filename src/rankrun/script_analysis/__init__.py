"""Static analysis of the user's script. Nothing here executes it."""
