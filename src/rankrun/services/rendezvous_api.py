"""The RPC interface to torch's rendezvous. The agent imports this, and never its implementation."""

from typing import Any, NamedTuple, Protocol

LEADER_ADDRESS_KEY = "rankrun/leader_address"


class RosterEntry(NamedTuple):
    """The last heartbeat of a node that waits or leads."""

    agent_id: str
    name: str
    nnodes: str
    timestamp: float


class RoundResult(NamedTuple):
    rank: int = 0
    node_count: int = 0
    round_id: str | None = None
    """None if the backend does not expose one."""
    error_type: str = ""
    """The class name of the exception that torch's handler raised; empty on success."""
    error_text: str = ""


class RendezvousApi(Protocol):
    def connect_backend(self, parameters: dict[str, Any]) -> None:
        """Create torch's handler from the arguments of `RendezvousParameters`."""

    def send_heartbeat(self, agent_id: str, name: str, nnodes: str, is_leader: bool) -> RosterEntry | None:
        """Write this node's roster entry. If it has none yet and another's `nnodes` differs, return that instead."""

    def list_waiting_nodes(self, max_count: int) -> list[str]:
        """Return the names in the unexpired ones of the latest `max_count` roster entries."""

    def start_round(
        self,
        previous_round_id: str | None,
        is_round_over: bool,
        expected_node_count: int,
        last_call_seconds: float | None,
    ) -> None:
        """Join the next round in the background. With `is_round_over`, end the previous one for its dead nodes."""

    def poll_round(self, timeout_seconds: float) -> RoundResult | None:
        """Return the result of `start_round`, or None if the round is still open after `timeout_seconds`."""

    def publish_leader_address(self, address: str) -> None: ...

    def fetch_leader_address(self) -> str: ...

    def fetch_static_leader_address(self, host: str, port: int) -> str:
        """Read the address from the TCPStore at `host` and `port`. Needs no `connect_backend`."""

    def count_waiting_nodes(self) -> int: ...

    def count_running_nodes(self) -> int:
        """Return the size of the current round if it is complete, and 0 while it is open."""

    def get_round_id(self) -> str | None: ...

    def is_closed(self) -> bool: ...

    def close_rendezvous(self) -> None: ...
