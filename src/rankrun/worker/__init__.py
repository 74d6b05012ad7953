"""Code that is injected into each worker. It uses only the standard library."""
