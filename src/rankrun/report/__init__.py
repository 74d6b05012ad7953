"""Builds reports and renders them for the terminal, as JSON and as HTML."""
