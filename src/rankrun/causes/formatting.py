"""Format diagnoses and messages as English or Chinese text."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from string import Formatter

from rankrun.causes.catalog import find_case, read_tables
from rankrun.model.diagnoses import Diagnosis, Language, MessageArgument
from rankrun.model.report import Cause
from rankrun.utils.formatting import format_names
from rankrun.utils.redaction import redact_text

MAX_RANGE_COUNT = 6
MAX_HOST_COUNT = 3
MAX_ARGUMENT_LENGTH = 300


def describe_diagnosis(diagnosis: Diagnosis, lang: Language) -> Cause:
    """Return the report's `Cause` for `diagnosis`, with all of its text in `lang`."""
    case_text = find_case(diagnosis.id, diagnosis.case).text
    arguments = {"ranks": diagnosis.ranks, **diagnosis.arguments}
    specific_fixes = [format_message(message.key, lang, **message.arguments) for message in diagnosis.fixes]
    return Cause(
        id=diagnosis.id,
        case=diagnosis.case,
        certainty=diagnosis.certainty,
        summary=_append_hosts(next(fill_templates(case_text.summary[lang], arguments, lang)), diagnosis, lang),
        ranks=diagnosis.ranks,
        location=diagnosis.location,
        evidence=diagnosis.evidence,
        fixes=(*specific_fixes, *fill_templates(case_text.fixes[lang], arguments, lang)),
        explanation=_fill_template(case_text.explanation[lang], arguments, lang),
        details=tuple(format_message(message.key, lang, **message.arguments) for message in diagnosis.details),
        rank_locations=diagnosis.rank_locations,
        hosts=diagnosis.hosts,
    )


def format_message(key: str, lang: Language, /, **arguments: MessageArgument) -> str:
    """Return the message `key` of `messages/*.toml`, with its placeholders filled from `arguments`."""
    return _fill_template(_load_messages()[key][lang], arguments, lang)


def format_ranks(ranks: Iterable[int], lang: Language) -> str:
    """Format `ranks` as ranges, such as "rank 3" or "ranks 0, 2-7"."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    numbers = format_message("list_separator", lang).join(
        f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MAX_RANGE_COUNT]
    )
    if omitted_count := sum(map(len, runs[MAX_RANGE_COUNT:])):
        return format_message("ranks_and_more", lang, numbers=numbers, more=omitted_count)
    return format_message("ranks_one" if len(ordered) == 1 else "ranks_many", lang, numbers=numbers)


def fill_templates(templates: Iterable[str], arguments: Mapping[str, MessageArgument], lang: Language) -> Iterator[str]:
    """Yield the filled templates, skipping each one that has a placeholder with a missing or empty value."""
    available_names = {name for name, value in arguments.items() if value not in ("", ())}
    return (
        _fill_template(template, arguments, lang)
        for template in templates
        if get_placeholders(template) <= available_names
    )


def get_placeholders(template: str) -> set[str]:
    return {name for _, name, _, _ in Formatter().parse(template) if name}


def ensure_period(text: str, lang: Language) -> str:
    """Append a period unless `text` has final punctuation. A summary that ends with a quoted error may lack it."""
    return text if text.endswith(tuple(".!?。！？…")) else text + ("。" if lang == "zh" else ".")


def _append_hosts(summary: str, diagnosis: Diagnosis, lang: Language) -> str:
    if not diagnosis.hosts or "host" in diagnosis.arguments:
        return summary
    return ensure_period(summary, lang) + format_message(
        "on_hosts", lang, hosts=format_names(diagnosis.hosts, MAX_HOST_COUNT)
    )


def _fill_template(template: str, arguments: Mapping[str, MessageArgument], lang: Language) -> str:
    pieces = []
    for text, name, _, _ in Formatter().parse(template):
        pieces.append(text)
        if name is None:
            continue
        argument = arguments[name]
        if isinstance(argument, tuple):
            prefix = "".join(pieces)
            ranks_text = format_ranks(argument, lang)
            starts_sentence = not prefix or prefix.endswith(". ")
            pieces.append(ranks_text.capitalize() if lang == "en" and starts_sentence else ranks_text)
        else:
            pieces.append(_truncate_middle(str(argument)))
    return "".join(pieces)


def _truncate_middle(text: str) -> str:
    """Shorten `text` to MAX_ARGUMENT_LENGTH, keeping both the start of an error message and the end of a path."""
    if len(text) <= MAX_ARGUMENT_LENGTH:
        return text
    # Redact first: truncation could separate a secret from the name by which it is recognized.
    text, half = redact_text(text), MAX_ARGUMENT_LENGTH // 2
    return text if len(text) <= MAX_ARGUMENT_LENGTH else f"{text[:half]}…{text[1 - half :]}"


@cache
def _load_messages() -> dict[str, dict[Language, str]]:
    return {key: message for table in read_tables("messages").values() for key, message in table.items()}
