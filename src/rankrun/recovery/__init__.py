"""Decides what follows a failed attempt: a restart, a retry with a remedy, or the end of the job."""
