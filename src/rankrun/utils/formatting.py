"""Language-independent formatting of sizes, durations and lists."""

from collections.abc import Sequence

_UNIT_SECONDS = (86400, 3600, 60, 1)


def format_size(byte_count: int) -> str:
    return f"{byte_count / 2**30:.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"


def format_duration(seconds: float, unit_names: Sequence[str] = ("d", "h", "min", "s")) -> str:
    """Format as "0.25 s", "7.5 s", "42 s" or "2 h 5 min": at most two adjacent units. Negative values print as 0."""
    if seconds < 10:
        return f"{round(max(0, seconds), 2 if seconds < 1 else 1):g} {unit_names[-1]}"
    parts: list[str] = []
    remainder = round(seconds)
    for name, unit_seconds in zip(unit_names, _UNIT_SECONDS, strict=True):
        count, remainder = divmod(remainder, unit_seconds)
        if count or parts:
            parts.append(f"{count} {name}" if count else "")
    return " ".join(parts[:2]).strip()


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and mark any omission with an ellipsis."""
    return ", ".join(names[:max_count]) + ", …" * (len(names) > max_count)
