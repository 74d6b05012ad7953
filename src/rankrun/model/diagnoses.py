"""Language-independent results of diagnosis."""

from typing import Literal

from msgspec import Struct, field

from rankrun.model.exceptions import Frame

Certainty = Literal["certain", "likely", "possible"]
Language = Literal["en", "zh"]
MessageArgument = str | int | tuple[int, ...]
"""A value for a message placeholder. A tuple is a set of ranks, and is formatted like "ranks 1-7"."""


class Evidence(Struct, frozen=True, omit_defaults=True):
    text: str
    """A verbatim quote."""
    rank: int | None = None
    file: str | None = None
    """The log file that contains `text`, if any."""
    line: int | None = None


class RankLocation(Struct, frozen=True, omit_defaults=True):
    """A source location shared by a set of ranks."""

    ranks: tuple[int, ...]
    frame: Frame
    stack: tuple[Frame, ...] = ()
    """The call stack, outermost frame first."""
    waits_for: tuple[int, ...] = ()


class Message(Struct, frozen=True, omit_defaults=True):
    """A message key from `causes/messages/`, and the values for its placeholders."""

    key: str
    arguments: dict[str, MessageArgument] = field(default_factory=dict, name="facts")


class Diagnosis(Struct, frozen=True, omit_defaults=True):
    id: str
    case: str | None
    certainty: Certainty
    ranks: tuple[int, ...] = ()
    """The root cause ranks. Ranks with only a secondary failure are never included."""
    location: Frame | None = None
    evidence: tuple[Evidence, ...] = ()
    """The most significant line comes first."""
    arguments: dict[str, MessageArgument] = field(default_factory=dict, name="facts")
    """Values for the placeholders in the case's text."""
    rank_locations: tuple[RankLocation, ...] = field(default=(), name="places")
    """The location of each set of ranks, when `location` alone is not enough."""
    details: tuple[Message, ...] = ()
    """Additional information about this failure, shown after the case's explanation."""
    fixes: tuple[Message, ...] = field(default=(), name="advice")
    """Fixes specific to this failure, shown before the case's generic fixes."""
    hosts: tuple[str, ...] = ()
    """The hosts of `ranks`, in a multi-node job."""
