"""Starts a service: a Python child process that answers RPC requests."""

import subprocess
import sys
from collections.abc import Mapping

from rankrun.process.manager import ProcessManager
from rankrun.rpc.channel import create_channel
from rankrun.rpc.subprocess_client import SubprocessClient


def spawn_service(
    process_manager: ProcessManager, script_path: str, env: Mapping[str, str] | None = None
) -> SubprocessClient:
    """Run `python script_path DESCRIPTOR`, where DESCRIPTOR is the server's end of the RPC channel."""
    client_end, server_end = create_channel()
    with server_end:
        process = process_manager.spawn(
            [sys.executable, script_path, str(server_end.fileno())],
            is_service=True,
            pass_fds=[server_end.fileno()],
            env=env,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
        )
    return SubprocessClient(client_end, lambda: process_manager.kill_service(process))
