"""Renders the report as JSON."""

from functools import lru_cache
from typing import Any

import msgspec

from rankrun.model.report import Report
from rankrun.utils.redaction import redact_command, redact_text


def render_report(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(redact_record(report))) + b"\n"


def redact_record(record: object) -> Any:
    """Convert `record` to built-in types, and redact the secrets in every string."""
    return _redact_value(msgspec.to_builtins(record))


def _redact_value(value: Any, key: str = "") -> Any:
    if isinstance(value, str):
        return _redact_string(value)
    if isinstance(value, dict):
        return {name: _redact_value(item, name) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_redact_value(item) for item in (redact_command(value) if key == "command" else value)]
    return value


@lru_cache(maxsize=512)
def _redact_string(text: str) -> str:
    """Redact `text` and escape lone surrogates. Cached, because the report is rewritten on every event."""
    return redact_text(text.encode(errors="backslashreplace").decode())
