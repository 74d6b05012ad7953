"""The membership of a single-node job, which needs no rendezvous and listens only on loopback."""

from rankrun.cluster.store import StoreServer, uses_agent_store
from rankrun.host.network import is_loopback
from rankrun.model.attempts import AttemptResult, AttemptState, RankAssignment, RestartDecision
from rankrun.model.spec import RendezvousSpec
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.job_monitor import JobMonitor
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.recovery.policy import RestartPolicy


class SingleNode:
    def __init__(
        self, rendezvous: RendezvousSpec, policy: RestartPolicy, attempt_monitor: AttemptMonitor, store: StoreServer
    ) -> None:
        self._rendezvous = rendezvous
        self._policy = policy
        self._attempt_monitor = attempt_monitor
        self._store = store

    async def join(self, state: AttemptState, local_world_size: int) -> RankAssignment:
        rendezvous, serves_store = self._rendezvous, uses_agent_store(self._rendezvous)
        is_static = rendezvous.backend == "static"
        requested_host = rendezvous.host if is_static else rendezvous.local_address or "localhost"
        host = requested_host if is_loopback(requested_host) else "localhost"
        return RankAssignment(
            state=state,
            node_count=1,
            node_rank=0,
            first_rank=0,
            local_world_size=local_world_size,
            world_size=local_world_size,
            first_role_rank=0,
            role_world_size=local_world_size,
            store_host=host,
            store_port=await self._store.restart(host, rendezvous.port if is_static else 0, serves_store),
            uses_agent_store=serves_store,
        )

    async def monitor_attempt(self, assignment: RankAssignment, node: NodeMonitor) -> RestartDecision:
        result = await self._attempt_monitor.wait_for_result(JobMonitor([node], assignment.world_size))
        return self._policy.decide(assignment.state, result)

    def leave(self, state: AttemptState, result: AttemptResult) -> None:
        """There is no other node to notify."""

    async def close(self, result: AttemptResult) -> None:
        """The store exits with the job's other processes."""
