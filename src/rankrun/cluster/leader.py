"""The leader role: admits followers, assigns ranks, and decides the result of each attempt for all nodes."""

import asyncio
import logging
from functools import partial

from msgspec.structs import replace

from rankrun.cluster import failure_detector, rank_assignment
from rankrun.cluster.failure_detector import PortProber
from rankrun.cluster.protocol import NO_ATTEMPT, AgentInfo, EndCommand, FollowerApi, RejectCommand, StartCommand
from rankrun.cluster.remote_agent import RemoteAgent
from rankrun.cluster.rendezvous.handler import RendezvousHandler, diagnose_nnodes_mismatch
from rankrun.cluster.store import uses_agent_store
from rankrun.host import network
from rankrun.model.attempts import AttemptResult, AttemptState, RankAssignment, RestartDecision, StartupError
from rankrun.model.diagnoses import Diagnosis, Message, MessageArgument
from rankrun.model.events import NoticeIssued
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.job_monitor import JobMonitor
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.recovery.policy import RestartPolicy
from rankrun.rpc.connection import Connection
from rankrun.rpc.protocol import bind
from rankrun.utils.formatting import format_names
from rankrun.utils.tasks import get_loop_time, run_until_first, wait_for_any

_JOIN_POLL_INTERVAL_SECONDS = 1.0
_LOSS_CONFIRMATION_TIMEOUT_SECONDS = 4.0
_SECONDARY_CAUSE_IDS = ("peer-lost", "collective-timeout", "unknown", "rank-left-early", "rank-stalled")
"""What workers report when the root cause is on another node."""

logger = logging.getLogger(__name__)


class Leader:
    """Leads one rendezvous round of `node_count` nodes, which can run several attempts."""

    def __init__(
        self,
        info: AgentInfo,
        node_count: int,
        rendezvous: RendezvousHandler,
        policy: RestartPolicy,
        attempt_monitor: AttemptMonitor,
        probe_port: PortProber = network.probe_port,
    ) -> None:
        self._info = info
        self._node_count = node_count
        self._rendezvous = rendezvous
        self._policy = policy
        self._attempt_monitor = attempt_monitor
        self._probe_port = probe_port
        self._followers: dict[int, RemoteAgent] = {}
        """By rendezvous rank."""
        self._membership_changed = asyncio.Event()
        self._is_attempt_running = False

    async def serve_follower(self, agent: AgentInfo, connection: Connection) -> None:
        """Reject `agent`, or serve it until `connection` closes."""
        rank = agent.rendezvous_rank
        known = self._followers.get(rank)
        if diagnosis := self._diagnose_incompatibility(agent, known):
            logger.info("Rejecting %s: %s", agent.name, diagnosis.case)
            connection.notify(bind(FollowerApi.enqueue_command, RejectCommand(diagnosis)))
        elif known and known.info.agent_id == agent.agent_id:
            logger.info("Follower %s reconnected", known.info.name)
            await known.serve_connection(connection)
        elif self._is_attempt_running or not 0 <= rank < self._node_count:
            logger.info("Rejecting %s until a later round: rendezvous rank %d is not available", agent.name, rank)
            connection.notify(bind(FollowerApi.enqueue_command, RejectCommand()))
        else:
            if network.is_loopback(agent.address.host):
                agent = replace(agent, address=replace(agent.address, host=connection.peer_address))
            logger.info("Admitting %s with rendezvous rank %d", agent.name, rank)
            self._followers[rank] = RemoteAgent(agent, self._membership_changed.set)
            await self._followers[rank].serve_connection(connection)

    async def join(self, state: AttemptState) -> RankAssignment | None:
        """Start an attempt on all nodes. Return this node's ranks, or None if a new rendezvous round is needed."""
        try:
            assignment = await self._start_attempt(state) if await self._wait_for_followers() else None
        except StartupError as error:
            self._broadcast_decision(NO_ATTEMPT, RestartDecision(error.result))
            raise
        if not assignment:
            connected_count = 1 + sum(follower.is_connected for follower in self._followers.values())
            expected_count = max(self._rendezvous.spec.min_nodes, connected_count)
            logger.info("Ending the round: %d of %d nodes are connected", connected_count, self._node_count)
            self._broadcast_decision(NO_ATTEMPT, self._policy.decide_after_join(state, expected_count))
        return assignment

    async def monitor_attempt(self, assignment: RankAssignment, node: NodeMonitor) -> RestartDecision:
        """Wait until the workers end, a node is lost or a node asks to join. Send the decision to all followers."""
        state, followers = assignment.state, list(self._followers.values())
        hosts = [(assignment.ranks, self._info.name), *((follower.ranks, follower.info.name) for follower in followers)]
        hosts.sort(key=lambda host: host[0].start)
        job_monitor = JobMonitor([node, *followers], assignment.world_size, hosts)
        loss_task = asyncio.create_task(self._wait_for_follower_loss(state, node, job_monitor))
        try:
            outcome: AttemptResult | RestartDecision = await run_until_first(
                self._wait_for_result(job_monitor, loss_task),
                asyncio.shield(loss_task),
                self._wait_for_joining_nodes(state, job_monitor),
            )
        finally:
            loss_task.cancel()
        if isinstance(outcome, AttemptResult):
            node_ranks = job_monitor.get_node_ranks(outcome.diagnosis.ranks) if outcome.diagnosis else []
            suspect_node = (node_ranks[0], hosts[node_ranks[0]][1]) if len(node_ranks) == 1 else None
            outcome = self._policy.decide(state, outcome, self._node_count, self._count_absent_nodes(), suspect_node)
        self._broadcast_decision(state.attempt_index, outcome)
        return outcome

    def leave(self, state: AttemptState, result: AttemptResult) -> None:
        """Tell the followers to continue without this node, if the restart policy allows it."""
        result = failure_detector.build_departure_result(self._info, result)
        self._broadcast_decision(state.attempt_index, self._policy.decide(state, result, self._node_count, 1))

    def close(self) -> None:
        for follower in self._followers.values():
            follower.close()

    def _diagnose_incompatibility(self, agent: AgentInfo, known: RemoteAgent | None) -> Diagnosis | None:
        """Return why `agent` can never join. `known` is the follower that has its rendezvous rank, if any."""
        leader = self._info
        if agent.protocol_version != leader.protocol_version:
            return Diagnosis("bad-arguments", "launchers-differ", "certain", arguments={"host": leader.name})
        if agent.nnodes != leader.nnodes:
            return diagnose_nnodes_mismatch(agent.nnodes, leader.nnodes, leader.name)
        if agent.run_id != leader.run_id:
            arguments: dict[str, MessageArgument] = {"theirs": leader.run_id, "host": leader.name}
            return Diagnosis("bad-arguments", "ids-differ", "certain", arguments=arguments)
        holder = known.info if known and known.is_present else None
        if agent.rendezvous_rank == leader.rendezvous_rank:
            holder = leader
        if holder and holder.agent_id != agent.agent_id:
            return self._rendezvous.diagnose_rank_conflict(holder)
        return None

    async def _wait_for_followers(self) -> bool:
        """Return True once all followers are ready, or False if the rendezvous stops waiting for a missing one."""
        rendezvous, deadline = self._rendezvous, self._rendezvous.deadline
        start_time = all_present_time = get_loop_time()
        deadline.postpone_report()
        while True:
            self._membership_changed.clear()
            present = [follower for follower in self._followers.values() if follower.is_present]
            now = get_loop_time()
            if len(present) == self._node_count - 1:
                all_present_time = now
                if all(follower.ready_state for follower in present):
                    return True
            elif now - start_time > rendezvous.connect_timeout_seconds or (
                len(present) < len(self._followers) and now - all_present_time > rendezvous.reconnect_timeout_seconds
            ):
                return False
            if deadline.is_report_due:
                reason = self._describe_missing_nodes(present)
                if deadline.report_wait(reason, "too-few-joined"):
                    for follower in present:
                        follower.publish(NoticeIssued(reason))
            await wait_for_any(asyncio.create_task(self._membership_changed.wait()), timeout=0.5)
            self._membership_changed.set()  # ends the task above after a timeout
            await asyncio.sleep(self._node_count / 20_000)  # batches the reports of thousands of nodes

    def _describe_missing_nodes(self, present: list[RemoteAgent]) -> Message:
        agents = [self._info, *(follower.info for follower in present)]
        missing_ranks = sorted(set(range(self._node_count)) - {agent.rendezvous_rank for agent in agents})
        unready_names = [follower.info.name for follower in present if not follower.ready_state]
        arguments: dict[str, MessageArgument] = {
            "joined": len(agents),
            "expected": self._node_count,
            "names": format_names([agent.name for agent in agents]),
            "missing": format_names(list(map(str, missing_ranks)) or unready_names),
        }
        return Message("waiting_for_node_ranks" if missing_ranks else "waiting_for_ready", arguments)

    async def _start_attempt(self, state: AttemptState) -> RankAssignment | None:
        """Open the worker store on node rank 0 and send each follower its ranks. Return None if that store fails."""
        followers, rendezvous = self._followers.values(), self._rendezvous
        agents = rank_assignment.order_agents([self._info, *(follower.info for follower in followers)])
        store_follower = self._followers.get(agents[0].rendezvous_rank)
        store_port = await (store_follower.open_store() if store_follower else rendezvous.open_worker_store())
        if not store_port:
            logger.info("%s did not open the worker store", agents[0].name)
            return None
        # The leader may be new to the job, so the most advanced state of any node applies.
        states = [state, *(follower.ready_state for follower in followers if follower.ready_state)]
        state = max(states, key=lambda candidate: (candidate.attempt_index, candidate.restart_count))
        store_host = rendezvous.get_worker_store_host(agents[0])
        assignments = rank_assignment.assign_ranks(
            agents, state, store_host, store_port, uses_agent_store(rendezvous.spec)
        )
        logger.info("Starting attempt %d on %d nodes", state.attempt_index, len(agents))
        ranks = assignments[self._info].ranks
        for follower in followers:
            follower.send_command(StartCommand(assignments[follower.info], self._info, (ranks.start, ranks.stop)))
        self._is_attempt_running = True
        return assignments[self._info]

    def _broadcast_decision(self, attempt_index: int, decision: RestartDecision) -> None:
        logger.info(
            "Ending attempt %d on all nodes: outcome=%s, restart=%s, expected_node_count=%d",
            attempt_index,
            decision.result.outcome,
            decision.restart_message is not None,
            decision.expected_node_count,
        )
        self._is_attempt_running = False
        for follower in self._followers.values():
            follower.send_command(EndCommand(attempt_index, decision))

    def _count_absent_nodes(self) -> int:
        return sum(not follower.is_present for follower in self._followers.values())

    async def _wait_for_result(
        self, job_monitor: JobMonitor, loss_task: asyncio.Task[RestartDecision]
    ) -> AttemptResult | RestartDecision:
        """Return the workers' result, corrected for the followers that did not respond during its diagnosis."""
        result = await self._attempt_monitor.wait_for_result(job_monitor)
        followers, diagnosis = self._followers.values(), result.diagnosis
        unresponsive = [follower for follower in followers if not (follower.is_responsive and follower.is_connected)]
        if not (diagnosis and unresponsive):
            return result
        peers = [follower.peer for follower in unresponsive]
        detail = failure_detector.describe_unresponsive_peers(peers)
        logger.info("Diagnosed %s without a response from %s", diagnosis.id, detail.arguments["hosts"])
        if diagnosis.id in _SECONDARY_CAUSE_IDS or diagnosis.case == "mesh":
            # Only secondary failures are visible, so the root cause is probably on an unresponsive node.
            is_any_disconnected = not all(follower.is_connected for follower in unresponsive)
            if is_any_disconnected and await wait_for_any(loss_task, timeout=_LOSS_CONFIRMATION_TIMEOUT_SECONDS):
                return loss_task.result()
            return failure_detector.build_loss_result("node-silent", peers)
        return replace(result, diagnosis=replace(diagnosis, details=(*diagnosis.details, detail)))

    async def _wait_for_follower_loss(
        self, state: AttemptState, node: NodeMonitor, job_monitor: JobMonitor
    ) -> RestartDecision:
        followers = self._followers.values()
        while True:
            self._membership_changed.clear()
            for follower in followers:
                if follower.departure_result:
                    result = failure_detector.build_departure_result(follower.info, follower.departure_result)
                    return self._policy.decide(state, result, self._node_count, self._count_absent_nodes())
            suspects = [follower for follower in followers if not (follower.is_connected or follower.status.finished)]
            if not suspects:
                await self._membership_changed.wait()
                continue
            can_continue = self._policy.can_continue_without(state, len(suspects), self._node_count)
            reason = await failure_detector.wait_for_node_loss(
                [follower.peer for follower in suspects],
                partial(getattr, suspects[0], "is_connected"),
                node,
                self._probe_port,
                is_fatal=any(follower.info.hosts_store for follower in suspects) or not can_continue,
                publish_notice=job_monitor.publish,
            )
            if not reason:
                continue
            peers = [follower.peer for follower in followers if not follower.is_connected]
            logger.info("Lost %s: %s", format_names([peer.agent.name for peer in peers]), reason)
            if not (reason == "node-silent" and node.status.finished):
                result = failure_detector.build_loss_result(reason, peers)
                return self._policy.decide(state, result, self._node_count, len(peers))
            # The local workers succeeded. The job succeeds too, once those of every connected follower have.
            if all(follower.status.finished for follower in followers if follower.is_connected):
                job_monitor.publish(NoticeIssued(failure_detector.describe_unresponsive_peers(peers)))
                return RestartDecision(AttemptResult("succeeded"))

    async def _wait_for_joining_nodes(self, state: AttemptState, job_monitor: JobMonitor) -> RestartDecision:
        """Return a restart that admits waiting nodes, unless the attempt is about to end for another reason."""
        while True:
            await asyncio.sleep(_JOIN_POLL_INTERVAL_SECONDS)
            if not (joining_count := await self._rendezvous.count_joining_nodes()):
                continue
            is_ending = any(node.status.finished or node.status.failed for node in job_monitor.nodes)
            if not (is_ending or self._count_absent_nodes()):
                node_count = min(self._rendezvous.spec.max_nodes, self._node_count + joining_count)
                logger.info("Restarting with %d nodes: %d are waiting to join", node_count, joining_count)
                return self._policy.decide_after_join(state, node_count)
