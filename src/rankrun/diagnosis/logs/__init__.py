"""Diagnoses a job from the events of its logs. The entry point is `analysis.diagnose_logs`."""
