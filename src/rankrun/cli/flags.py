"""The flags of `rankrun run`: torchrun's, followed by rankrun's own."""

import argparse
import os
import re
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from rankrun.model.spec import StreamSelection

_DEFAULT_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_MAX_LOCAL_WORLD_SIZE = 4096

_ValueParser = Callable[[str], Any]


class Flag(NamedTuple):
    name: str
    help: str
    metavar: str | None = None
    """None for a boolean flag."""
    parse: _ValueParser = str
    default: str | None = None
    short_name: str | None = None

    @property
    def dest(self) -> str:
        return self.name.replace("-", "_")

    @property
    def spellings(self) -> list[str]:
        return list(dict.fromkeys([f"--{self.name}", f"--{self.dest}"]))


def _build_value_parser(pattern: str, expected: str, convert: _ValueParser) -> _ValueParser:
    """Return a parser that applies `convert` to a value that matches `pattern`. Its error message names `expected`."""

    def parse_value(text: str) -> Any:
        if not re.fullmatch(pattern, text.strip()):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return convert(text.strip())

    return parse_value


def _build_choice_parser(*choices: str) -> _ValueParser:
    return _build_value_parser("|".join(choices), " or ".join(choices), str)


def _convert_node_range(text: str) -> tuple[int, int]:
    min_nodes, max_nodes = int(text.partition(":")[0]), int(text.rpartition(":")[2])
    if not 0 < min_nodes <= max_nodes:
        raise argparse.ArgumentTypeError(f"expected 0 < MIN <= MAX, not {text}")
    return min_nodes, max_nodes


def _convert_worker_count(text: str) -> int | str:
    if text.isdecimal() and not 0 < int(text) <= _MAX_LOCAL_WORLD_SIZE:
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_LOCAL_WORLD_SIZE} workers per node, not {text}")
    return int(text) if text.isdecimal() else text


def _convert_streams(text: str) -> StreamSelection:
    if ":" not in text:
        return StreamSelection(int(text))
    pairs = (item.split(":") for item in text.split(","))
    return StreamSelection(0, {int(local_rank): int(streams) for local_rank, streams in pairs})


def _convert_settings(text: str) -> dict[str, str]:
    return {key.strip(): value.strip() for key, value in (item.split("=", 1) for item in text.split(",") if item)}


def _parse_filters(text: str) -> tuple[str, ...]:
    """Split on commas. A doubled comma is a literal comma."""
    return tuple(item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")) if text else ()


def _parse_signals(text: str) -> tuple[str, ...]:
    names = tuple(text.split(","))
    for name in map(str.strip, names):
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a signal that can be handled")
    return names


def _parse_port(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, not {text!r}") from None


def parse_endpoint(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w.:-]*?))(?::(\d+))?", text.strip())
    if not match or (match[2] or "").endswith(":"):
        raise argparse.ArgumentTypeError(f"expected HOST[:PORT], with an IPv6 address in brackets, not {text!r}")
    return match[1] or match[2], _parse_port(match[3]) if match[3] else None


parse_boolean = _build_value_parser(
    r"(?i)\d+|true|false|yes|no|on|off|", "1 or 0", lambda text: bool(re.match(r"(?i)0*[1-9]|[ty]|on", text))
)
_parse_count = _build_value_parser(r"\d+", "a non-negative integer", int)
_parse_seconds = _build_value_parser(r"(\d+\.?\d*|\.\d+)(e-?\d)?", "a number of seconds", float)
_parse_node_range = _build_value_parser(r"\d+(:\d+)?", "N or MIN:MAX", _convert_node_range)
_parse_worker_count = _build_value_parser(
    r"\d+|[A-Za-z]\w*", "a count, or auto, cpu, gpu or xpu", _convert_worker_count
)
_parse_streams = _build_value_parser(
    r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "0 to 3, or a list such as 0:1,1:3", _convert_streams
)
_parse_ranks = _build_value_parser(
    r"(\d+ *(, *\d+ *)*)?", "a list such as 0,1", lambda text: frozenset(map(int, re.findall(r"\d+", text)))
)
_parse_settings = _build_value_parser(r"([^=,]+=[^,]+(,[^=,]+=[^,]+)*)?", "KEY=VALUE,KEY=VALUE", _convert_settings)
_parse_backend = _build_value_parser(r"[\w:,]+", "a name such as gloo", str.lower)
_parse_start_method = _build_choice_parser("spawn", "fork", "forkserver")
_parse_event_handler = _build_choice_parser("null", "console")
_parse_numa_binding = _build_choice_parser("node", "socket", "exclusive", "core-complex")
_parse_warm_start = _build_choice_parser("auto", "off")

TORCHRUN_FLAGS = (
    Flag("nproc-per-node", "workers on this node: a count, or auto, cpu, gpu or xpu", "N", _parse_worker_count, "1"),
    Flag("max-restarts", "maximum number of worker group restarts", "N", _parse_count, "0"),
    Flag("module", "run SCRIPT as a module, like `python -m`", short_name="-m"),
    Flag("no-python", "execute SCRIPT directly, without the Python interpreter"),
    Flag("run-path", "run SCRIPT with runpy.run_path, and record its exceptions"),
    Flag("start-method", "multiprocessing start method for --run-path", "NAME", _parse_start_method, "spawn"),
    Flag("standalone", "run on a single node with a free port and a new run id; overrides the rendezvous flags"),
    Flag("nnodes", "number of nodes; a range makes the job elastic", "N|MIN:MAX", _parse_node_range, "1:1"),
    Flag("rdzv-backend", "rendezvous backend: static, c10d, etcd, etcd-v2 or a plugin", "NAME", default="static"),
    Flag("rdzv-endpoint", "rendezvous endpoint", "HOST[:PORT]", default=""),
    Flag("rdzv-id", "job id; must be the same on every node", "ID", default="none"),
    Flag("rdzv-conf", "rendezvous backend settings", "KEY=VALUE,...", _parse_settings, ""),
    Flag("node-rank", "rank of this node; only an ordering hint unless the backend is static", "N", _parse_count, "0"),
    Flag("master-addr", "address of node 0, for the static backend", "HOST", default="127.0.0.1"),
    Flag(
        "master-port",
        "store port for the static backend (default: 29500; any free port on one node)",
        "PORT",
        _parse_port,
    ),
    Flag("local-addr", "address that this node advertises to the other nodes", "HOST"),
    Flag("role", "role name of the workers; also the line prefix for --tee", "NAME", default="default"),
    Flag("log-dir", "parent of the run directory; /dev/null disables log files", "DIR"),
    Flag(
        "redirects",
        "redirect output to log files: 1 stdout, 2 stderr, 3 both, or per local rank, as in 0:1,1:3",
        "STREAMS",
        _parse_streams,
        "0",
        "-r",
    ),
    Flag("tee", "like --redirects, but also write to the console", "STREAMS", _parse_streams, "0", "-t"),
    Flag("local-ranks-filter", "show only these local ranks on the console", "0,1,...", _parse_ranks, ""),
    Flag(
        "duplicate-stdout-filters", "copy --tee stdout lines containing TEXT to a file", "TEXT,...", _parse_filters, ""
    ),
    Flag(
        "duplicate-stderr-filters", "copy --tee stderr lines containing TEXT to a file", "TEXT,...", _parse_filters, ""
    ),
    Flag("logs-specs", "plugin that defines the log file layout", "NAME"),
    Flag(
        "event-log-handler", "handler for torch elastic events: null or console", "NAME", _parse_event_handler, "null"
    ),
    Flag(
        "monitor-interval",
        "worker polling interval; values below 0.5 act as 0.5, and exits are detected immediately",
        "SECONDS",
        _parse_seconds,
        "0.1",
    ),
    Flag(
        "numa-binding",
        "bind each worker to the CPUs near its GPU: node, socket, exclusive or core-complex",
        "MODE",
        _parse_numa_binding,
    ),
    Flag(
        "signals-to-handle",
        "signals that are forwarded to the workers and terminate the job",
        "NAME,...",
        _parse_signals,
        _DEFAULT_SIGNALS,
    ),
    Flag("shutdown-timeout", "grace period before workers receive SIGKILL (default: 30)", "SECONDS", _parse_seconds),
    Flag("virtual-local-rank", "set LOCAL_RANK=0 in each worker, and make only its own GPU visible"),
)
TORCHRUN_2_14_FLAGS = (
    Flag("log-line-prefix-template", "line prefix for --tee, such as '${hostname}:${rank}: '", "TEXT"),
)
PRINT_COMPLETION_FLAG = Flag(
    "print-completion", "print a completion script for bash, zsh or tcsh; needs shtab", "SHELL"
)
"""Added in torch 2.15. Like --help, it launches nothing."""
TORCHRUN_2_16_FLAGS = (
    Flag("exit-barrier-timeout", "no effect: each node waits for the outcome of the job", "SECONDS", _parse_float),
)
LEGACY_FLAGS = (Flag("use-env", "do not pass --local-rank to the script"),)
RANKRUN_FLAGS = (
    Flag("report", "write the JSON report to FILE on each notice and on exit", "FILE"),
    Flag(
        "stall-notice",
        "after a stall of this length, report the ranks that block the job, without terminating it",
        "SECONDS",
        _parse_seconds,
        "30",
    ),
    Flag(
        "hang-timeout", "terminate the attempt after a stall of this length (default: never)", "SECONDS", _parse_seconds
    ),
    Flag(
        "warm-start",
        "off disables the fork server: each worker gets a new interpreter",
        "auto|off",
        _parse_warm_start,
        "auto",
    ),
    Flag("backend", "override the script's process group backend, for example with gloo", "NAME", _parse_backend),
    Flag("share-gpus", "allow more workers than GPUs: assign GPUs round-robin"),
    Flag("shrink-on-oom", "after a GPU out-of-memory error, halve the value of this script flag and retry", "FLAG"),
    Flag("auto-fix", "retry with a setting that fixes the root cause and cannot change results"),
    Flag("pdb", "open a post-mortem debugger on the root cause rank's exception"),
)


def get_environment_default(flag: Flag) -> tuple[str, str] | None:
    """Return the name and value of the environment variable that sets `flag`, or None if there is none."""
    if flag in LEGACY_FLAGS or flag.name in ("logs-specs", "numa-binding"):
        return None
    names = [f"{'RANKRUN' if flag in RANKRUN_FLAGS else 'PET'}_{flag.dest.upper()}"]
    if flag.name in ("shutdown-timeout", "exit-barrier-timeout"):
        names.append(f"TORCH_ELASTIC_{flag.dest.upper()}")
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), None)
