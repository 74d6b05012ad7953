"""Match an exception's text or a log line against the catalog's patterns."""

import re
from functools import cache

from msgspec import Struct

from rankrun.causes.catalog import Case, Pattern, load_cases

MAX_CONTEXT_LENGTH = 2048
"""Characters on each side of a literal that count as its line. A progress bar can produce a line of megabytes."""

_compile_regex = cache(re.compile)
# Tracebacks quote source lines, which contain an exception's name and message whether or not it was raised.
_SOURCE_LINE = re.compile(r"[\W\d]*(?:rank\d+\W[\W\d]*)?(?:raise|except) ")


class CaseMatch(Struct, frozen=True):
    case: Case
    arguments: dict[str, str]
    line: str
    """The line that matched."""


def match_case(text: str) -> CaseMatch | None:
    """Return the match of the highest-priority case in `text`, or None."""
    normalized = normalize_quotes(text)
    for case, pattern in _list_patterns_by_priority():
        if pattern.literal in normalized and (case_match := match_pattern(case, pattern, text)):
            return case_match
    return None


def match_pattern(case: Case, pattern: Pattern, text: str) -> CaseMatch | None:
    """Return the match for the first line of `text` that matches `pattern`, or None."""
    normalized = normalize_quotes(text)
    end = 0
    while (index := normalized.find(pattern.literal, end)) >= 0:
        start, end = _find_line_bounds(text, index, index + len(pattern.literal))
        line, original_line = normalized[start:end].strip(), text[start:end].strip()
        if _SOURCE_LINE.match(line) or any(substring in line for substring in pattern.exclude):
            continue
        if pattern.regex is None:
            return CaseMatch(case, {}, original_line)
        if regex_match := _compile_regex(pattern.regex).search(line):
            arguments = {name: value for name, value in regex_match.groupdict().items() if value}
            return CaseMatch(case, arguments, original_line)
    return None


def normalize_quotes(text: str) -> str:
    """Replace typographic quotes, which forums and chat programs insert into pasted logs, with ASCII quotes."""
    return text.replace("‘", "'").replace("’", "'").replace("“", '"').replace("”", '"')


def _find_line_bounds(text: str, start: int, end: int) -> tuple[int, int]:
    min_index, max_index = max(0, start - MAX_CONTEXT_LENGTH), min(len(text), end + MAX_CONTEXT_LENGTH)
    newline = text.find("\n", end, max_index)
    return max(min_index, text.rfind("\n", min_index, start) + 1), max_index if newline < 0 else newline


@cache
def _list_patterns_by_priority() -> list[tuple[Case, Pattern]]:
    ordered = sorted(load_cases(), key=lambda case: case.priority, reverse=True)
    return [(case, pattern) for case in ordered for pattern in case.patterns]
