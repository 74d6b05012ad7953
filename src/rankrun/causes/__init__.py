"""The catalog of failure causes, and the user-facing messages in each language."""
