"""Merges the workers' stdout and stderr, and routes them to the console and to log files."""
