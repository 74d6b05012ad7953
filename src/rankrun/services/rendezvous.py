"""Runs torch's rendezvous handler in a process that the agent can replace when a network fault blocks it."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from rankrun.services import rendezvous_internals
from rankrun.services.rendezvous_api import LEADER_ADDRESS_KEY, RendezvousApi, RosterEntry, RoundResult
from rankrun.utils.errors import log_and_suppress

_STORE_TIMEOUT = timedelta(seconds=5)
_ROSTER_TTL_SECONDS = 15.0
"""The same as torch's heartbeat timeout."""

logger = logging.getLogger(__name__)


class RendezvousService(RendezvousApi):
    def __init__(self) -> None:
        self._handler: Any = None
        self._round_store: Any = None
        self._roster_store: Any = None
        self._roster_key = ""
        self._round_thread: threading.Thread | None = None
        self._round_result: RoundResult | None = None

    def connect_backend(self, parameters: dict[str, Any]) -> None:
        # The agent starts a new store for each attempt; torch would reuse its shared one.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

        self._handler = registry.get_rendezvous_handler(RendezvousParameters(**parameters))
        rendezvous_internals.skip_master_address()
        self._roster_store = rendezvous_internals.get_persistent_store(self._handler)

    def send_heartbeat(self, agent_id: str, name: str, nnodes: str, is_leader: bool) -> RosterEntry | None:
        if self._roster_store is None:
            return None
        if not (is_leader or self._roster_key):
            # Compare only a few entries, or thousands of nodes would each read thousands of them.
            for entry in self._read_roster(["leader", *self._get_latest_indexes(3)]):
                if entry.nnodes != nnodes:
                    return entry
            self._roster_key = self._build_key(self._roster_store.add(self._build_key("count"), 1))
        key = self._build_key("leader") if is_leader else self._roster_key
        self._roster_store.set(key, json.dumps(RosterEntry(agent_id, name, nnodes, time.time())))
        return None

    def list_waiting_nodes(self, max_count: int) -> list[str]:
        entries = [] if self._roster_store is None else self._read_roster(self._get_latest_indexes(max_count))
        return sorted({entry.agent_id: entry.name for entry in entries}.values())

    def start_round(
        self,
        previous_round_id: str | None,
        is_round_over: bool,
        expected_node_count: int,
        last_call_seconds: float | None,
    ) -> None:
        self._round_result = None
        override = rendezvous_internals.LastCallOverride(
            self._handler, previous_round_id, expected_node_count, last_call_seconds
        )
        ended_round_id = previous_round_id if is_round_over else None
        self._round_thread = threading.Thread(target=self._join_round, args=(override, ended_round_id), daemon=True)
        self._round_thread.start()

    def poll_round(self, timeout_seconds: float) -> RoundResult | None:
        assert self._round_thread
        self._round_thread.join(timeout_seconds)
        result = self._round_result
        if result and self._roster_key:  # this node no longer waits
            self._roster_store.set(self._roster_key, "null")
        return result

    def publish_leader_address(self, address: str) -> None:
        self._round_store.set(LEADER_ADDRESS_KEY, address)

    def fetch_leader_address(self) -> str:
        return str(self._round_store.get(LEADER_ADDRESS_KEY).decode())

    def fetch_static_leader_address(self, host: str, port: int) -> str:
        from torch.distributed import TCPStore

        store = TCPStore(host, port, timeout=_STORE_TIMEOUT, wait_for_workers=False)
        return str(store.get(LEADER_ADDRESS_KEY).decode())

    def count_waiting_nodes(self) -> int:
        return int(self._handler.num_nodes_waiting())

    def count_running_nodes(self) -> int:
        return rendezvous_internals.count_running_nodes(self._handler)

    def get_round_id(self) -> str | None:
        return rendezvous_internals.get_round_id(self._handler)

    def is_closed(self) -> bool:
        return bool(self._handler.is_closed())

    def close_rendezvous(self) -> None:
        self._handler.set_closed()

    def _join_round(self, override: rendezvous_internals.LastCallOverride, ended_round_id: str | None) -> None:
        try:
            if ended_round_id is not None:
                rendezvous_internals.end_round(self._handler, ended_round_id)
            with override.apply_override():
                info = self._handler.next_rendezvous()
            if not isinstance(info, tuple):  # torch 2.4 and later
                info = info.store, info.rank, info.world_size
            self._round_store, rank, node_count = info
            self._round_result = RoundResult(rank, node_count, self.get_round_id())
        except Exception as error:  # the agent logs it
            self._round_result = RoundResult(error_type=type(error).__name__, error_text=str(error).partition("\n")[0])

    def _build_key(self, suffix: int | str) -> str:
        return f"rankrun/roster/{self._handler.get_run_id()}/{suffix}"

    def _get_latest_indexes(self, max_count: int) -> range:
        last_index = self._roster_store.add(self._build_key("count"), 0)
        return range(last_index, max(0, last_index - max_count), -1)

    def _read_roster(self, suffixes: Iterable[int | str]) -> list[RosterEntry]:
        """Return the unexpired entries whose keys end with `suffixes`."""
        entries = []
        for key in map(self._build_key, suffixes):
            with log_and_suppress(logger, f"read {key}", LookupError, ValueError):
                if self._roster_store.check([key]) and (fields := json.loads(self._roster_store.get(key))):
                    entries.append(RosterEntry(*fields))
        return [entry for entry in entries if abs(time.time() - entry.timestamp) < _ROSTER_TTL_SECONDS]
