"""Resource limits of this process, which its children inherit."""

import resource


def raise_open_file_limit() -> int:
    """Raise the soft limit on open files to the hard limit, and return it."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit
