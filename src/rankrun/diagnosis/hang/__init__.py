"""Diagnoses deadlocks and stalls from worker observations. docs/hangs.md describes the rules."""
