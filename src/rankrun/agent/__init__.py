"""The launcher process of one node: runs the attempt loop, and owns the attempt state and the worker group."""
