"""Selects the root cause of a failed attempt from the workers' exit information."""
