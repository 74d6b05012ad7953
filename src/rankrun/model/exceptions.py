"""A Python exception, either captured inside a worker or parsed from a log."""

from msgspec import Struct


class Frame(Struct, frozen=True, omit_defaults=True):
    file: str
    line: int
    function: str = ""
    source: str = ""


class ExceptionInfo(Struct, frozen=True, omit_defaults=True):
    type: str
    """As a traceback prints it: `KeyError`, `torch.OutOfMemoryError`."""
    message: str = ""
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    previous: "ExceptionInfo | None" = None
    """The exception's `__cause__` or `__context__`."""
    has_explicit_cause: bool = False
    """Whether `previous` was set by `raise ... from`."""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type
