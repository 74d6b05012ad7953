"""Render the catalog as terminal text, and as Markdown for docs/causes.md."""

import re
from collections.abc import Iterator

from rankrun.causes.catalog import Case, load_cases
from rankrun.causes.formatting import describe_diagnosis, format_message
from rankrun.model.diagnoses import Diagnosis, Language
from rankrun.model.report import Cause


def list_cause_ids() -> list[str]:
    return [case.id for case in load_cases() if case.name is None]


def render_cause_list(lang: Language) -> str:
    """Render one line for each cause id, with its summary."""
    width = max(map(len, list_cause_ids()))
    lines = [f"{case.id:{width}}  {_describe_case(case, lang).summary}" for case in load_cases() if case.name is None]
    return "\n".join([*lines, "", format_message("catalog_footer", lang)])


def render_cause(cause_id: str, lang: Language) -> str:
    """Render every case of `cause_id`, with its fixes and a sample line."""
    return "\n\n".join("\n".join(_render_case_lines(case, lang)) for case in load_cases() if case.id == cause_id)


def render_markdown() -> str:
    """Render the generated part of docs/causes.md."""
    rows = [
        f"| [`{case.id}`](#{case.id}) | {_escape_markdown(_describe_case(case, 'en').summary)} |"
        for case in load_cases()
        if case.name is None
    ]
    pattern_count = sum(len(case.patterns) for case in load_cases())
    blocks = [
        "## Ids",
        f"{len(rows)} ids, {len(load_cases())} cases and {pattern_count} patterns.",
        "\n".join(["| Id | Meaning |", "| --- | --- |", *rows]),
    ]
    for case in load_cases():
        blocks.extend(_render_case_blocks(case))
    return "\n\n".join(blocks) + "\n"


def _render_case_lines(case: Case, lang: Language) -> Iterator[str]:
    cause = _describe_case(case, lang)
    yield f"{case.id}{f' / {case.name}' if case.name else ''}: {cause.summary}"
    yield f"  {cause.explanation}"
    yield from (f"  {format_message('catalog_fix', lang)}{fix}" for fix in cause.fixes)
    if case.patterns:
        yield f"  {format_message('catalog_example', lang)}{case.patterns[0].sample}"


def _render_case_blocks(case: Case) -> Iterator[str]:
    cause = _describe_case(case, "en")
    yield f"### {case.id} / {case.name}" if case.name else f"## {case.id}"
    yield _escape_markdown(f"{cause.summary} {cause.explanation}")
    yield "\n".join(f"{number}. {_escape_markdown(fix)}" for number, fix in enumerate(cause.fixes, 1))
    if case.patterns:
        yield "\n".join(["```text", *(pattern.sample for pattern in case.patterns), "```"])


def _describe_case(case: Case, lang: Language) -> Cause:
    return describe_diagnosis(Diagnosis(case.id, case.name, case.certainty), lang)


def _escape_markdown(text: str) -> str:
    # Underscores inside a word, as in nearly all identifiers, are not Markdown syntax and need no escaping.
    return re.sub(r"[\\`*<\[~]|\b_+|_+\b", lambda match: "".join(f"\\{character}" for character in match[0]), text)
