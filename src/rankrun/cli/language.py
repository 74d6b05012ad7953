"""The `--lang` flag, which every command accepts."""

import argparse
import os

from rankrun.model.diagnoses import Language


def add_language_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--lang",
        type=_parse_language,
        metavar="en|zh",
        default=os.environ.get("RANKRUN_LANG") or _get_locale_language(),
        help="language of diagnoses and notices (default: from the locale)",
    )


def _parse_language(text: str) -> Language:
    if text.lower().startswith("zh"):
        return "zh"
    if text.lower().startswith("en"):
        return "en"
    raise argparse.ArgumentTypeError(f"expected en or zh, not {text!r}")


def _get_locale_language() -> Language:
    names = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")
    return "zh" if next(filter(None, map(os.environ.get, names)), "").startswith("zh") else "en"
