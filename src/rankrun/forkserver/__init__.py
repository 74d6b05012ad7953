"""The warm-start fork server: imports libraries once, then forks workers and services.

A forked worker inherits everything that this package loads. It therefore uses only the standard library, and does not
import `logging` or `asyncio`: the agent logs on its behalf, from `PreloadResult.log_messages`.
"""
