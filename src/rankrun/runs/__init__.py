"""The event bus of a run, and the subscribers that write its run directory and console messages."""
