"""All access to private parts of torch's rendezvous handlers. A missing part slows recovery, but never fails a job.

c10d and etcd-v2 use the dynamic handler, which has `_state_holder`. etcd has its own handler, with `_rdzv_impl`.
"""

import json
import logging
import math
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rankrun.utils.errors import log_and_suppress

_DYNAMIC_MODULE = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
_ETCD_MODULE = "torch.distributed.elastic.rendezvous.etcd_rendezvous"
_TOTAL_POLLS_PER_SECOND = 100
"""Summed over all nodes."""

logger = logging.getLogger(__name__)


def get_persistent_store(handler: Any) -> Any:
    """Return a store whose keys outlive a round, or None if the handler has none."""
    if _is_etcd_handler(handler):
        with log_and_suppress(logger, "create an EtcdStore", AttributeError, KeyError, TypeError):
            etcd = handler._rdzv_impl
            return sys.modules[_ETCD_MODULE].EtcdStore(etcd.client, etcd.get_path("/rankrun"))
    return getattr(handler, "_store", None)


def skip_master_address() -> None:
    """Disable torch's exchange of `MASTER_ADDR`, which is unused here and blocks for minutes if rank 0 has died."""
    with log_and_suppress(logger, "patch RendezvousStoreInfo", AttributeError, KeyError):
        info_class = sys.modules[_DYNAMIC_MODULE].RendezvousStoreInfo
        info_class.build = staticmethod(lambda *_, **__: info_class("", 0))


def get_round_id(handler: Any) -> str | None:
    with log_and_suppress(logger, "read the round id", Exception):
        if _is_dynamic_handler(handler):
            return str(handler._state_holder.state.round)
        if _is_etcd_handler(handler):
            return str(handler._rdzv_impl.get_rdzv_state()[1]["version"])
    return None


def count_running_nodes(handler: Any) -> int:
    """Return the size of the current round if it is complete, and 0 while it is open."""
    with log_and_suppress(logger, "count the participants", Exception):
        if _is_dynamic_handler(handler):
            state = handler._state_holder.state
            return len(state.participants) if state.complete else 0
        if _is_etcd_handler(handler):
            state = handler._rdzv_impl.get_rdzv_state()[1]
            return len(state["participants"]) if state["status"] == "final" else 0
    return 0


def end_round(handler: Any, round_id: str) -> None:
    """End round `round_id` now. torch does the same when a dead node's heartbeat expires, after 10 to 15 s."""
    with log_and_suppress(logger, f"end round {round_id}", Exception):
        if _is_dynamic_handler(handler):
            _end_dynamic_round(handler, round_id)
        elif _is_etcd_handler(handler):
            etcd = handler._rdzv_impl
            entry, state = etcd.get_rdzv_state()
            if (state["status"], state["version"]) == ("final", round_id):
                etcd.client.delete(entry.key, prevValue=entry.value)


def _end_dynamic_round(handler: Any, round_id: str) -> None:
    holder = handler._state_holder
    handler._stop_heartbeats()
    with handler._heartbeat_lock:
        holder._cache_duration = 0
        holder.sync()
        while str(holder.state.round) == round_id and holder.state.complete:
            for node in holder.state.participants:
                holder.state.last_heartbeats.pop(node, None)
            holder.state.participants.clear()
            sys.modules[_DYNAMIC_MODULE]._remove_participant_epilogue(holder.state, handler.settings)
            holder.mark_dirty()
            holder.sync()


def _is_dynamic_handler(handler: Any) -> bool:
    return hasattr(handler, "_state_holder")


def _is_etcd_handler(handler: Any) -> bool:
    return hasattr(handler, "_rdzv_impl")


class LastCallOverride:
    """Ends a round's last call early, and polls more often than torch's once per second.

    The round after `previous_round_id` completes as soon as it has `expected_node_count` nodes. Any round completes
    `last_call_seconds` after it has reached `min_nodes`.
    """

    def __init__(
        self, handler: Any, previous_round_id: str | None, expected_node_count: int, last_call_seconds: float | None
    ) -> None:
        self._handler = handler
        self._next_round_id = str(int(previous_round_id) + 1) if previous_round_id else None
        self._expected_node_count = expected_node_count
        self._last_call_seconds = math.inf if last_call_seconds is None else last_call_seconds
        self._poll_interval_seconds = min(1.0, max(0.05, expected_node_count / _TOTAL_POLLS_PER_SECOND))
        self._last_call_start_times: dict[str, float] = {}

    @contextmanager
    def apply_override(self) -> Iterator[None]:
        stop_event = threading.Event()
        if _is_etcd_handler(self._handler):
            threading.Thread(target=self._poll_etcd_round, args=(stop_event,), daemon=True).start()
        elif _is_dynamic_handler(self._handler):
            with log_and_suppress(logger, "patch the poll delay", AttributeError, KeyError):
                self._handler._state_holder._cache_duration = 0
                # torch calls `_delay` between two polls, in the only thread that may modify the state.
                vars(sys.modules[_DYNAMIC_MODULE])["_delay"] = self._poll_dynamic_round
        try:
            yield
        finally:
            stop_event.set()

    def _should_complete_round(self, round_id: str, node_count: int) -> bool:
        """Call only for an open round that has at least `min_nodes`."""
        now = time.monotonic()
        if now - self._last_call_start_times.setdefault(round_id, now) >= self._last_call_seconds:
            return True
        return round_id == self._next_round_id and node_count >= self._expected_node_count

    def _poll_dynamic_round(self, seconds: object) -> None:
        """Replace torch's `_delay(seconds)`."""
        with log_and_suppress(logger, "shorten the last call", AttributeError):
            state = self._handler._state_holder.state
            if state.deadline and self._should_complete_round(str(state.round), len(state.participants)):
                state.deadline -= timedelta(days=1)
                self._handler._state_holder.mark_dirty()
        time.sleep(self._poll_interval_seconds * random.uniform(0.5, 1.5))

    def _poll_etcd_round(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(self._poll_interval_seconds):
            with log_and_suppress(logger, "shorten the last call", Exception):
                etcd = self._handler._rdzv_impl
                entry, state = etcd.get_rdzv_state()
                node_count = len(state["participants"]) if state["status"] == "joinable" else 0
                if node_count >= etcd._num_min_workers and self._should_complete_round(state["version"], node_count):
                    frozen_state = json.dumps({**state, "status": "frozen", "keep_alives": []})
                    ttl_seconds = sys.modules[_ETCD_MODULE].CONST_ETCD_FROZEN_TTL
                    etcd.client.test_and_set(entry.key, frozen_state, entry.value, ttl_seconds)
