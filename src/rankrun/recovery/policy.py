"""The restart policy: decides whether an attempt is followed by a restart, a retry, a rendezvous, or nothing."""

from rankrun.model.attempts import AttemptResult, AttemptState, RestartDecision
from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.spec import JobSpec
from rankrun.recovery.remedies import select_remedy

EVICTION_FAILURE_COUNT = 3
"""A node that alone causes this many consecutive failures is evicted from an elastic job."""


class RestartPolicy:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._recent_suspect_names: list[str | None] = []
        self._evicted_faults: set[object] = set()

    def decide(
        self,
        state: AttemptState,
        result: AttemptResult,
        node_count: int = 1,
        lost_count: int = 0,
        suspect_node: tuple[int, str] | None = None,
    ) -> RestartDecision:
        """Decide what follows an attempt of `node_count` nodes, `lost_count` of which are gone.

        `suspect_node` is the node rank and name of the node that has all root-cause ranks, if one does.
        Another attempt follows if the decision has a `restart_message`; an evicted node exits instead.
        """
        diagnosis, max_restarts = result.diagnosis, self._spec.max_restarts
        if result.outcome == "succeeded" or result.is_fatal or (result.outcome == "terminated" and not lost_count):
            return RestartDecision(result)
        if diagnosis and not lost_count and (remedy := select_remedy(self._spec, state.remedies, diagnosis)):
            return RestartDecision(result, Message("retrying_with_remedy"), state.restart_count, remedy=remedy)
        restart_count, remaining_count = min(max_restarts, state.restart_count + 1), node_count - lost_count
        # With enough nodes left the job continues, as it does when a node joins, even if no restart is left.
        if lost_count and self._has_min_nodes(remaining_count):
            message = Message("continuing_without_nodes", {"nodes": remaining_count})
            return RestartDecision(result, message, restart_count, remaining_count)
        suspect_names = [*self._recent_suspect_names, suspect_node and suspect_node[1]]
        self._recent_suspect_names = suspect_names[-EVICTION_FAILURE_COUNT:]
        if diagnosis and suspect_node and self._has_min_nodes(node_count - 1) and self._should_evict(diagnosis):
            message = Message("node_evicted", {"host": suspect_node[1], "nodes": node_count - 1})
            return RestartDecision(result, message, restart_count, node_count - 1, suspect_node[0])
        if state.restart_count >= max_restarts:
            return RestartDecision(result)
        message = Message("restarting", {"restart_count": restart_count, "max_restarts": max_restarts})
        return RestartDecision(result, message, restart_count, self._spec.rendezvous.min_nodes if lost_count else 0)

    def decide_after_join(self, state: AttemptState, node_count: int) -> RestartDecision:
        """Stop the attempt so that `node_count` nodes can rendezvous. This does not count as a restart."""
        message = Message("node_joining", {"nodes": node_count})
        return RestartDecision(AttemptResult("terminated"), message, state.restart_count, node_count)

    def can_continue_without(self, state: AttemptState, lost_count: int, node_count: int) -> bool:
        return self._has_min_nodes(node_count - lost_count) or state.restart_count < self._spec.max_restarts

    def _has_min_nodes(self, node_count: int) -> bool:
        return node_count >= self._spec.rendezvous.min_nodes

    def _should_evict(self, diagnosis: Diagnosis) -> bool:
        if diagnosis.id == "gpu-hardware":
            return diagnosis.certainty != "possible"
        # A fault that follows the job to another node is the script's, and would get every node evicted.
        fault, names = (diagnosis.id, diagnosis.location), self._recent_suspect_names
        if names != names[-1:] * EVICTION_FAILURE_COUNT or fault in self._evicted_faults:
            return False
        self._evicted_faults.add(fault)
        return True
