"""A real leader and real followers on socket pairs, with fake workers, stores and port probes."""

import asyncio
import functools
import socket

from fake_clock import run_with_fake_clock

from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.cluster.follower import Follower
from rankrun.cluster.leader import Leader
from rankrun.cluster.protocol import AgentAddress, AgentInfo, HandshakeApi
from rankrun.cluster.rendezvous import create_rendezvous_handler
from rankrun.model.attempts import AttemptState
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.failures import FailureCandidate, FailurePriority
from rankrun.model.observations import NodeStatus
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.recovery.policy import RestartPolicy
from rankrun.rpc.connection import Connection
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import get_loop_time

AGENT_PORT = 4000
STORE_PORT = 5000
"""Plus the rendezvous rank of the node that opens the store."""
DYNAMIC_FLAGS = ("--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1")


def use_fake_clock(test):
    @functools.wraps(test)
    def run_test(*args, **kwargs):
        run_with_fake_clock(test(*args, **kwargs))

    return run_test


async def measure_duration(awaitable):
    """Return the result of `awaitable`, and the seconds that it took."""
    start_time = get_loop_time()
    return await awaitable, get_loop_time() - start_time


def build_agent_info(rank, **overrides):
    fields = {"agent_id": str(rank), "host_name": f"node{rank}", "run_id": "JOB", "nnodes": "2", "role": "default"}
    address = AgentAddress(f"10.77.0.{rank + 1}", AGENT_PORT)
    return AgentInfo(rendezvous_rank=rank, address=address, local_world_size=1, **{**fields, **overrides})


async def create_connection_pair():
    return [Connection(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]


class FakeProber:
    """Every host gives `agent_failure` on the agent's port, and `other_failure` on any other."""

    def __init__(self, agent_failure=None, other_failure="refused"):
        self.agent_failure, self.other_failure = agent_failure, other_failure
        self.probe_count = 0

    async def __call__(self, host, port, timeout_seconds=2):
        self.probe_count += 1
        return self.agent_failure if port == AGENT_PORT else self.other_failure


class FakeNode:
    """Stands in for a `NodeMonitor` with one worker."""

    def __init__(self, rank=0):
        self.rank = rank
        self.status = NodeStatus()
        self.status_changes = Publisher()
        self.is_idle = False
        self.response_delay_seconds = 0
        self.candidates = []
        self.events = []

    @property
    def is_obstructed(self):
        return self.is_idle or self.status.failed or self.status.finished

    def finish_worker(self):
        self.status = NodeStatus(finished=True)
        self.status_changes.publish(None)

    def fail_worker(self, cause_id="script-error"):
        priority = FailurePriority.SECONDARY if cause_id == "peer-lost" else FailurePriority.FAILED
        self.candidates = [FailureCandidate(priority, Diagnosis(cause_id, None, "certain", (self.rank,)), 0)]
        self.status = NodeStatus(failed=True)
        self.status_changes.publish(None)

    async def collect_failures(self, extended_wait):
        await asyncio.sleep(self.response_delay_seconds)
        return self.candidates

    async def collect_worker_states(self, history_length, dump_stacks):
        return []

    def publish(self, event):
        self.events.append(event)


class FakeStore:
    async def restart(self, host, port, serve=True, keys=None):
        return STORE_PORT


class FakeCluster:
    """`agents` and `nodes` are indexed by rendezvous rank. Followers are added with `add_follower`."""

    def __init__(self, *flags, node_count=2, **leader_overrides):
        self.spec = build_job_spec(
            LaunchParser().parse_command_line([f"--nnodes={node_count}", "--master-addr=10.77.0.1", *flags, "train.py"])
        )
        self.prober = FakeProber()
        self.nodes = [FakeNode(rank) for rank in range(node_count)]
        self.blocked_ranks = set()
        self.joining_count = 0
        self._connections = {}
        self._tasks = []
        rendezvous = create_rendezvous_handler(self.spec.rendezvous, FakeStore(), None, self._create_publisher(0))
        rendezvous.count_joining_nodes = lambda: asyncio.sleep(0, self.joining_count)
        self.leader = Leader(
            build_agent_info(0, **leader_overrides), node_count, rendezvous, *self._create_collaborators(), self.prober
        )
        self.agents = {0: self.leader}

    def add_follower(self, rank, **overrides):
        follower = Follower(
            build_agent_info(rank, **overrides),
            AgentAddress("10.77.0.1", AGENT_PORT),
            *self._create_collaborators(),
            self._create_publisher(rank),
            lambda: asyncio.sleep(0, STORE_PORT + rank),
            self.prober,
            lambda host, port: self._connect_follower(rank),
        )
        self.agents.setdefault(rank, follower)
        return follower

    async def join_all(self, *states):
        """Add any missing followers, and return every node's assignment. `states` defaults to the first attempt's."""
        ranks = range(len(self.nodes))
        agents = [self.agents.get(rank) or self.add_follower(rank) for rank in ranks]
        states = states or [AttemptState()] * len(ranks)
        return await asyncio.gather(*(agent.join(state) for agent, state in zip(agents, states, strict=True)))

    async def start_attempt(self):
        """Return a task for each node's decision, once the initial status reports have arrived."""
        assignments = await self.join_all()
        decisions = [
            asyncio.create_task(self.agents[rank].monitor_attempt(assignment, self.nodes[rank]))
            for rank, assignment in enumerate(assignments)
        ]
        await asyncio.sleep(0.1)
        return decisions

    def disconnect_follower(self, rank, agent_failure="no_answer", other_failure="refused"):
        """Close the follower's connection, and block new ones. The defaults describe a firewall rule."""
        self.prober.agent_failure, self.prober.other_failure = agent_failure, other_failure
        self.blocked_ranks.add(rank)
        self._connections[rank].close()

    def restore_network(self):
        self.prober.agent_failure = None
        self.blocked_ranks.clear()

    def _create_collaborators(self):
        return RestartPolicy(self.spec), AttemptMonitor(self.spec, detector_types=())

    def _create_publisher(self, rank):
        events = Publisher()
        events.subscribe(self.nodes[rank].publish)
        return events

    async def _connect_follower(self, rank):
        if rank in self.blocked_ranks:
            return None
        self._connections[rank], follower_connection = await create_connection_pair()
        self._tasks.append(asyncio.create_task(self._serve_connection(self._connections[rank])))
        return follower_connection

    async def _serve_connection(self, connection):
        try:
            if agent := await connection.receive_handshake(HandshakeApi.register, 10):
                await self.leader.serve_follower(agent, connection)
        finally:
            connection.close()
