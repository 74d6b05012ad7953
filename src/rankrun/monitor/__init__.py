"""Observes workers, nodes and whole jobs, and runs the detectors."""
