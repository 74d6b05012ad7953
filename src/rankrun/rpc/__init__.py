"""Typed remote procedure calls between agents, workers, services and commands."""
