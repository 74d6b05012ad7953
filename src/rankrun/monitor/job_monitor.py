"""All nodes of one attempt, as seen by the node that decides its result."""

import asyncio
from bisect import bisect
from collections.abc import Sequence
from itertools import chain
from math import inf
from typing import Protocol

from msgspec.structs import replace

from rankrun.model.diagnoses import Diagnosis
from rankrun.model.events import JobEvent
from rankrun.model.failures import FailureCandidate
from rankrun.model.observations import NodeStatus, WorkerObservation
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import get_loop_time

FULL_HISTORY_LENGTH = 2000
"""The Flight Recorder's default capacity."""
MIN_HISTORY_LENGTH = 4
_MAX_TOTAL_HISTORY_LENGTH = 100_000
"""Limits the collectives that one request gathers from all workers together."""


class MonitoredNode(Protocol):
    """This node, or a remote one."""

    status_changes: Publisher[None]

    @property
    def status(self) -> NodeStatus: ...
    async def collect_failures(self, extended_wait: bool) -> list[FailureCandidate]: ...
    async def collect_worker_states(self, history_length: int, dump_stacks: bool) -> list[WorkerObservation]: ...
    def publish(self, event: JobEvent) -> None: ...


class JobMonitor:
    def __init__(
        self, nodes: Sequence[MonitoredNode], world_size: int, hosts: Sequence[tuple[range, str]] = ()
    ) -> None:
        """`hosts` has the ranks and the name of each node, ordered by node rank."""
        self.nodes = nodes
        self.world_size = world_size
        self.stall: Diagnosis | None = None
        """The stall that the attempt is in. It explains a timeout that follows."""
        self._hosts = hosts
        self._last_observations: list[WorkerObservation] = []
        self._last_observation_time = -inf

    @property
    def status(self) -> NodeStatus:
        statuses = [node.status for node in self.nodes]
        return NodeStatus(
            failed=any(status.failed for status in statuses),
            finished=all(status.finished for status in statuses),
            blocked=all(status.blocked for status in statuses),
            stalled=any(status.stalled for status in statuses),
        )

    @property
    def is_progressing(self) -> bool:
        status = self.status
        return not (status.blocked or status.stalled)

    async def wait_until_ended(self) -> None:
        """Return when a worker has failed, or all have succeeded."""
        changed = asyncio.Event()
        subscriptions = [node.status_changes.subscribe(lambda _: changed.set()) for node in self.nodes]
        try:
            while not ((status := self.status).failed or status.finished):
                await changed.wait()
                changed.clear()
        finally:
            for unsubscribe in subscriptions:
                unsubscribe()

    async def collect_failures(self, extended_wait: bool) -> list[FailureCandidate]:
        return list(chain(*await asyncio.gather(*(node.collect_failures(extended_wait) for node in self.nodes))))

    async def collect_worker_states(
        self, history_length: int = MIN_HISTORY_LENGTH, dump_stacks: bool = True
    ) -> list[WorkerObservation]:
        """Observe every worker, with its last `history_length` collectives. With 0, no Flight Recorder is read."""
        history_length = min(history_length, max(MIN_HISTORY_LENGTH, _MAX_TOTAL_HISTORY_LENGTH // self.world_size))
        requests = (node.collect_worker_states(history_length, dump_stacks) for node in self.nodes)
        self._last_observations = list(chain(*await asyncio.gather(*requests)))
        self._last_observation_time = get_loop_time()
        return self._last_observations

    async def get_recent_worker_states(self, max_age_seconds: float) -> list[WorkerObservation]:
        """Reuse the last observations if they are recent enough. They may have no history of collectives."""
        if get_loop_time() - self._last_observation_time <= max_age_seconds:
            return self._last_observations
        return await self.collect_worker_states(history_length=0, dump_stacks=False)

    def get_node_ranks(self, ranks: Sequence[int]) -> list[int]:
        first_ranks = [host_ranks.start for host_ranks, _ in self._hosts]
        return sorted({bisect(first_ranks, rank) - 1 for rank in ranks}) if first_ranks else []

    def add_hosts(self, diagnosis: Diagnosis) -> Diagnosis:
        return replace(diagnosis, hosts=tuple(self._hosts[index][1] for index in self.get_node_ranks(diagnosis.ranks)))

    def publish(self, event: JobEvent) -> None:
        """Publish `event` on every node."""
        for node in self.nodes:
            node.publish(event)
