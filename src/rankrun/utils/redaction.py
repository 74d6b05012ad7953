"""Redacts tokens and passwords, because users share reports."""

import os
import re
import sys
from collections.abc import Sequence
from functools import cache

MASK = "***"

_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?<=[a-z][_-])(?:pass|pwd|auth)"
    r"|(?:api|access|account|app|auth|license|private|secret|wandb)[_.-]?key)"
)
_SECRET_FLAG = re.compile(rf"--?(?:[\w.-]{{0,60}}?{_NAME}|pass|pwd)", re.IGNORECASE)
_SECRET_ASSIGNMENT = re.compile(rf"([\w.+-]{{0,60}}?{_NAME}=).+", re.IGNORECASE | re.DOTALL)
_EXPRESSION = r"(?:None|True|False|null|true|false|str|self|args|os)\b|[A-Za-z_][\w.]{0,80}[(\[]|\$[{(A-Z]|\{"
_QUOTED = r"\\?(?P<quote>['\"])(?P<quoted>(?:(?!\\?(?P=quote))[^\n]){1,4000})"
_UNQUOTED = r"[^\s'\"&,;)=\\][^\s'\"&,;)\\]*"
# A pattern runs only on text that contains one of its keywords. Most text contains none, and substring search is fast.
_PATTERNS_BY_KEYWORDS = {
    "token secret pass pwd auth credential key": (
        rf"(?i:{_NAME})\\?['\"]?\]?[ \t]{{0,3}}(?:"
        rf"(?:: str )?[=:][ \t]{{0,3}}[bf]?{_QUOTED}"
        rf"|=[ \t]{{0,3}}(?!{_EXPRESSION})(?P<assigned>{_UNQUOTED})"
        # Text after a colon may be prose ("invalid token: expected a name"), unless it ends the line or has a digit.
        rf"|:[ \t]{{0,3}}(?!{_EXPRESSION})(?P<listed>(?=[^\s\d]{{0,80}}\d)[\w.~+/=@!#%-]{{6,}}|\S{{6,200}}(?=\r?$)))"
        rf"|(?<![\w-])--[\w.-]{{0,60}}?(?i:{_NAME})(?: +['\"]?|['\"], ['\"])(?![A-Z_]+(?:\]|$))"
        r"(?P<argument>[^\s'\"-][^\s'\"]*)"
    ),
    "://": (
        r"://[^\s/:@]{0,100}:(?!\d+/)(?P<password>[^\s'\"]{1,200})@(?=[\w\[])"
        r"|://(?P<user>[\w-]{20,200})@"
        r"|(?i:[?&](?:sig|signature|x-amz-signature|x-goog-signature|key))=(?P<signature>[^\s&'\"]+)"
        r"|(?:hooks\.slack\.com/services|/api/webhooks|/bot/v2/hook)/(?P<hook>[\w/-]+)"
    ),
    "bearer basic authorization cookie": (
        r"(?:\b(?:[Bb]earer|Basic)|(?i:authorization['\"]?: ['\"]?token)) (?![a-z]+\b)(?P<header>[\w.~+/=-]{12,})"
        r"|(?i:cookie)['\"]?: ['\"]?(?P<cookie>[\w-]{1,100}=[^\n'\"]+)"
    ),
    "login curl sshpass": (
        r"(?:wandb login(?: --\w+)? |(?:docker login|sshpass)[^\n]{0,100}? -p ?"
        r"|curl[^\n]{0,200}? (?:-u|--user) ['\"]?[^\s:]{0,100}:)(?![-`]|[a-z]{1,5}\b)(?P<login>[^\s'\"]{6,})"
    ),
    "private": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<pem>[A-Za-z0-9+/=\s\\]+)",
    "hf_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ sk- akia asia ltai aiza xox glpat- wandb_v1_ pypi- nvapi- eyj": (
        r"\b(?P<known>hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{20,}|sk-[\w-]{20,}"
        r"|A[KS]IA[A-Z0-9]{16}|LTAI[A-Za-z0-9]{12,}|AIza[\w-]{35}|xox[abprs]-[\w-]{10,}|glpat-[\w-]{16,}"
        r"|(?:pypi|nvapi)-[\w-]{40,}|(?<!-)eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
    ),
}
_NON_SECRET_NAME = re.compile(
    r"(?:(?:eos|bos|pad|unk|sep|cls|mask|per|stop|special|next|start|end|max|num|image|unexpected)[ _-]token"
    r"|(?:forward|backward|first|second|single|one|two|multi)[_-]pass)",
    re.IGNORECASE,
)
"""Machine-learning terms that resemble the name of a secret."""
_DISTINCTIVE_VALUE = re.compile(r"(?![/.~])(?=.*\d)(?=.*[A-Za-z])\S{8,}")
"""A value that is safe to redact wherever it occurs, because it cannot be an ordinary word, a number or a path."""


def redact_text(text: str) -> str:
    """Replace each secret with `MASK`. The number of lines is preserved."""
    for secret in _collect_process_secrets():
        text = text.replace(secret, MASK)
    lowercase = re.sub("token(?=[a-z])", "", text.lower())  # many training logs have "tokens/s" on every line
    for keywords, pattern in _PATTERNS_BY_KEYWORDS.items():
        if any(keyword in lowercase for keyword in keywords.split()):
            text = re.sub(pattern, _redact_match, text, flags=re.MULTILINE)
    return text


def redact_command(argv: Sequence[str]) -> tuple[str, ...]:
    pairs = zip(("", *argv), argv, strict=False)
    return tuple(redact_text(_redact_argument(previous, argument)) for previous, argument in pairs)


def redact_variable(name: str, value: str) -> str:
    return MASK if _is_secret_flag(f"--{name}") else redact_text(value)


def _is_secret_flag(flag: str) -> bool:
    return bool(_SECRET_FLAG.fullmatch(flag)) and not _NON_SECRET_NAME.search(flag)


def _redact_argument(previous: str, argument: str) -> str:
    """Redact the entire value of a secret flag or `name=value` argument, including any spaces and punctuation."""
    if _is_secret_flag(previous) and not argument.startswith("--"):
        return MASK
    assignment = _SECRET_ASSIGNMENT.fullmatch(argument)
    return assignment[1] + MASK if assignment and not _NON_SECRET_NAME.search(assignment[1]) else argument


@cache
def _collect_process_secrets() -> list[str]:
    """Return the secrets in this process's environment and argv, longest first.

    A script may print such a value without its name, and then no pattern would match it.
    """
    values = [value for name, value in os.environ.items() if _is_secret_flag(f"--{name}")]
    for previous, argument in zip(sys.argv, sys.argv[1:], strict=False):
        if (redacted := _redact_argument(previous, argument)) != argument:
            values.append(argument.removeprefix(redacted.removesuffix(MASK)))
    return sorted(filter(_DISTINCTIVE_VALUE.fullmatch, values), key=len, reverse=True)


def _redact_match(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    if _NON_SECRET_NAME.search(match.string, max(0, match.start() - 11), start):
        return match[0]
    newlines = "\n" * match.string.count("\n", start, end)  # preserves the numbers of the following lines
    return match.string[match.start() : start] + MASK + newlines + match.string[end : match.end()]
