"""Parses log text into events."""
