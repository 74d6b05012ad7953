"""Load the catalog from `cases/*.toml`. docs/causes.md describes how to add a case."""

import os
from functools import cache
from typing import Any, Generic, Literal, TypeVar

import msgspec
import tomli
from msgspec import Struct

from rankrun.model.diagnoses import Certainty, Language

Role = Literal["cause", "symptom", "wrapper"]
"""A symptom is a secondary failure; a wrapper only reports that another process failed."""

_ROLE_PRIORITY = {"wrapper": 0, "symptom": 1, "cause": 2}
_Text = TypeVar("_Text")


class Translated(Struct, Generic[_Text], frozen=True, forbid_unknown_fields=True):
    en: _Text
    zh: _Text

    def __getitem__(self, lang: Language) -> _Text:
        return self.zh if lang == "zh" else self.en


class CaseText(Struct, frozen=True):
    summary: Translated[tuple[str, ...]]
    """Templates in order of preference: the first with a value for every placeholder is used. The last has none."""
    explanation: Translated[str]
    fixes: Translated[tuple[str, ...]]


class Pattern(Struct, frozen=True, forbid_unknown_fields=True):
    literal: str
    """A case-sensitive substring that the line must contain."""
    sample: str
    """A line that this pattern matches."""
    regex: str | None = None
    """Must also match within the line; its named groups become message arguments."""
    exclude: tuple[str, ...] = ()
    """Substrings that mark a false positive: a line that contains any of them does not match."""


class Case(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    certainty: Certainty
    text: CaseText
    name: str | None = None
    """None for the general case of its id."""
    role: Role = "cause"
    weight: int = 50
    """Of two matches with the same role, the one with the higher weight has priority."""
    also_when_healthy: bool = False
    """A warning or retry that healthy jobs also print. Used only if the job failed without a better match."""
    patterns: tuple[Pattern, ...] = ()

    @property
    def priority(self) -> tuple[int, ...]:
        """Sort key; the highest is the most likely root cause. The tiers are wrapper < warning < symptom < cause."""
        tier = 1 if self.also_when_healthy else 2 * _ROLE_PRIORITY[self.role]
        return tier, self.weight, self.name is not None


def read_tables(subdirectory: str) -> dict[str, dict[str, Any]]:
    """Parse each TOML file in `subdirectory` of this package, keyed by file name without the suffix."""
    directory = os.path.join(os.path.dirname(__file__), subdirectory)
    tables = {}
    for name in sorted(os.listdir(directory)):
        if name.endswith(".toml"):
            with open(os.path.join(directory, name), "rb") as file:
                tables[name.removesuffix(".toml")] = tomli.load(file)
    return tables


@cache
def load_cases() -> tuple[Case, ...]:
    """Return all cases sorted by id, with each id's general case first."""
    entries = [
        {"id": stem.partition(".")[0], **entry}
        for stem, table in read_tables("cases").items()
        for entry in table["case"]
    ]
    entries.sort(key=lambda entry: (entry["id"], "name" in entry))
    general_texts: dict[str, dict[str, Any]] = {}
    for entry in entries:
        case_text = {field: entry.pop(field) for field in CaseText.__struct_fields__ if field in entry}
        # A named case inherits the fields that it omits from the general case, which sorts first.
        entry["text"] = general_texts.setdefault(entry["id"], case_text) | case_text
    return msgspec.convert(entries, tuple[Case, ...])


@cache
def find_case(cause_id: str, name: str | None) -> Case:
    for case in load_cases():
        if (case.id, case.name) == (cause_id, name):
            return case
    raise KeyError((cause_id, name))
