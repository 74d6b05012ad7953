"""The options and the language-independent results of `rankrun check`."""

from typing import Literal

from msgspec import Struct, field

from rankrun.model.diagnoses import MessageArgument
from rankrun.model.spec import JobSpec

CheckStatus = Literal["passed", "warned", "failed", "skipped"]


class CheckConfig(Struct, frozen=True):
    spec: JobSpec
    """`spec.script` is empty if no script was given."""
    nproc_per_node: int | str | None
    """None unless the flag was given."""
    force_gloo: bool
    timeout_seconds: float
    """`--deadline`: the limit for each check."""
    join_timeout_seconds: float
    """`--wait`: how long to wait for the other nodes."""


class CheckResult(Struct, frozen=True):
    name: str
    status: CheckStatus
    case: str
    """Selects the message `check_<case>`, and for a warning or a failure also `check_<case>_fix`."""
    arguments: dict[str, MessageArgument] = field(default_factory=dict, name="facts")
    node: str | None = None
    """The nodes that reported the result; None for this node."""


def make_pass(name: str, case: str, /, **arguments: MessageArgument) -> CheckResult:
    return CheckResult(name, "passed", case, arguments)


def make_warning(name: str, case: str, /, **arguments: MessageArgument) -> CheckResult:
    return CheckResult(name, "warned", case, arguments)


def make_failure(name: str, case: str, /, **arguments: MessageArgument) -> CheckResult:
    return CheckResult(name, "failed", case, arguments)


def make_skip(name: str, case: str, /, **arguments: MessageArgument) -> CheckResult:
    return CheckResult(name, "skipped", case, arguments)
