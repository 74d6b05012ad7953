"""`rankrun env`: prints the environment variables that run a script as a single rank, without a launcher."""

import argparse
import json
import shlex

from rankrun.agent import environment
from rankrun.cli.flags import TORCHRUN_FLAGS
from rankrun.cli.language import add_language_flag
from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.host.network import create_listener
from rankrun.model.attempts import AttemptState, RankAssignment

_EXAMPLES = """examples:
  eval "$(rankrun env)"; python -m pdb train.py
  rankrun env --dotenv > .env        for an IDE's run configuration"""
_HOST = "127.0.0.1"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankrun env",
        description="Print the environment variables that run a script as a single rank, without a launcher.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    format_group = parser.add_mutually_exclusive_group()
    format_group.add_argument("--dotenv", action="store_true", help="print NAME=value lines without export")
    format_group.add_argument(
        "--json", action="store_true", help='print a JSON object, as used by "env" in launch.json'
    )
    port_flag = next(flag for flag in TORCHRUN_FLAGS if flag.name == "master-port")
    parser.add_argument(
        *port_flag.spellings,
        type=port_flag.parse,
        metavar="PORT",
        help="value of MASTER_PORT (default: a currently free port)",
    )
    add_language_flag(parser)
    options = parser.parse_args(argv)
    variables = _build_single_rank_environment(options.master_port or _find_free_port())
    if options.json:
        print(json.dumps(variables, indent=2))
    else:
        prefix = "" if options.dotenv else "export "
        print("\n".join(f"{prefix}{name}={shlex.quote(value)}" for name, value in variables.items()))
    return 0


def _build_single_rank_environment(port: int) -> dict[str, str]:
    spec = build_job_spec(LaunchParser().parse_command_line(["--standalone", "--nnodes=1", "script"]))
    assignment = RankAssignment(
        state=AttemptState(),
        node_count=1,
        node_rank=0,
        first_rank=0,
        local_world_size=1,
        world_size=1,
        first_role_rank=0,
        role_world_size=1,
        store_host=_HOST,
        store_port=port,
        uses_agent_store=False,
    )
    return {**environment.build_worker_variables(spec, assignment, 0), **environment.build_job_variables(spec)}


def _find_free_port() -> int:
    with create_listener(_HOST, 0) as listener:
        return int(listener.getsockname()[1])
