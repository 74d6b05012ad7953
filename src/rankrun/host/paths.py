"""Searches the file system for the intended target of a path that does not exist."""

import difflib
import logging
import os
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)

_MAX_LISTED_COUNT = 5000
_MAX_COMPARED_COUNT = 500
_MAX_SUGGESTION_COUNT = 3


class PathSearchResult(NamedTuple):
    full_path: str
    deepest_directory: str
    """The longest prefix of `full_path` that is an existing directory."""
    alternative_path: str | None
    """An existing path: the same one with `~` and variables expanded, or resolved against another directory."""
    similar_names: list[str]
    dangling_link: str | None


def search_path(path: str, working_directory: str, other_directories: Sequence[str]) -> PathSearchResult:
    full_path = os.path.normpath(os.path.join(working_directory, path))
    directory, missing_name, suffix = full_path, "", ""
    while not os.path.isdir(directory):
        suffix = os.path.join(missing_name, suffix)
        directory, missing_name = os.path.split(directory)
    similar = [os.path.join(directory, name) for name in _find_similar_names(missing_name, _list_names(directory))]
    with_suffix = [os.path.normpath(os.path.join(prefix, suffix)) for prefix in similar]
    missing_path = os.path.join(directory, missing_name)
    return PathSearchResult(
        full_path,
        directory,
        _find_alternative_path(path, working_directory, other_directories),
        list(filter(os.path.exists, with_suffix)) or similar,
        missing_path if os.path.islink(missing_path) and not os.path.exists(missing_path) else None,
    )


def _find_alternative_path(path: str, working_directory: str, other_directories: Sequence[str]) -> str | None:
    candidates = [os.path.expandvars(os.path.expanduser(path.strip()))]
    if not os.path.isabs(path):
        names = _list_names(working_directory)[:_MAX_COMPARED_COUNT]
        children = [os.path.join(working_directory, name) for name in names if not name.startswith(".")]
        bases = [*other_directories, os.path.dirname(working_directory), *children]
        candidates += [os.path.join(base, path) for base in bases]
    return next(map(os.path.normpath, filter(os.path.exists, filter(os.path.isabs, candidates))), None)


def _find_similar_names(target: str, names: list[str]) -> list[str]:
    stem = os.path.splitext(target)[0].lower()
    same_stem = [name for name in names if os.path.splitext(name)[0].lower() == stem and name != target]
    ranked = sorted(names, key=lambda name: (name[:2] != target[:2], abs(len(name) - len(target))))
    matches = difflib.get_close_matches(target, ranked[:_MAX_COMPARED_COUNT], _MAX_SUGGESTION_COUNT + 1, 0.75)
    return (same_stem or [name for name in matches if name != target])[:_MAX_SUGGESTION_COUNT]


def _list_names(directory: str) -> list[str]:
    with log_and_suppress(logger, f"list {directory}", OSError), os.scandir(directory) as entries:
        return sorted(entry.name for entry in islice(entries, _MAX_LISTED_COUNT))
    return []
