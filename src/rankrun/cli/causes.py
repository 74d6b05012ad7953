"""`rankrun causes`: print the catalog of causes."""

import argparse
import difflib
import signal
import sys

from rankrun.causes.catalog import load_cases
from rankrun.causes.formatting import format_message
from rankrun.cli.language import add_language_flag
from rankrun.model.diagnoses import Language
from rankrun.report.catalog import list_cause_ids, render_cause, render_cause_list

MAX_SUGGESTION_COUNT = 5


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankrun causes", description="List the causes that rankrun can diagnose, or show one with its fixes."
    )
    parser.add_argument("id", nargs="?", metavar="ID", help="a cause's id, such as cuda-oom")
    add_language_flag(parser)
    args = parser.parse_args(argv)
    if args.id is not None and args.id not in list_cause_ids():
        print(f"{parser.prog}: {_format_unknown_id_error(args.id, args.lang)}", file=sys.stderr)
        return 2
    # Exit without a traceback, as other Unix commands do, when a reader such as `head` closes the pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(render_cause_list(args.lang) if args.id is None else render_cause(args.id, args.lang))
    return 0


def _format_unknown_id_error(cause_id: str, lang: Language) -> str:
    query = cause_id.lower()
    substring_matches = [case.id for case in load_cases() if query in f"{case.id}/{case.name or ''}"]
    suggestions = dict.fromkeys(substring_matches or difflib.get_close_matches(query, list_cause_ids()))
    message = format_message("catalog_unknown_id", lang, id=repr(cause_id))
    if not suggestions:
        return message
    ids = format_message("list_separator", lang).join(list(suggestions)[:MAX_SUGGESTION_COUNT])
    return f"{message}\n{format_message('catalog_suggestions', lang, ids=ids)}"
