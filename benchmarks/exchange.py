"""Measures the load on the leader of a large job: the real leader, with simulated followers on loopback connections.

python benchmarks/exchange.py [NODE_COUNT] [--healthy-seconds SECONDS]
"""

import argparse
import asyncio
import multiprocessing
import resource
import time

from msgspec.structs import replace

from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.cluster.leader import Leader
from rankrun.cluster.protocol import AgentAddress, AgentInfo, EndCommand, FollowerApi, HandshakeApi, LeaderApi
from rankrun.cluster.rendezvous import create_rendezvous_handler
from rankrun.host.network import create_listener
from rankrun.model.attempts import AttemptState
from rankrun.model.diagnoses import Diagnosis, Evidence
from rankrun.model.exceptions import Frame
from rankrun.model.failures import FailureCandidate, FailurePriority
from rankrun.model.observations import CollectiveCall, Hotspot, NodeStatus, WaitProfile, WorkerObservation
from rankrun.model.snapshots import Operation
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.process.limits import raise_open_file_limit
from rankrun.recovery.policy import RestartPolicy
from rankrun.rpc.connection import MAX_MESSAGE_BYTES, Connection, start_tcp_server
from rankrun.rpc.protocol import bind
from rankrun.utils.publisher import Publisher

LOCAL_WORLD_SIZE = 8
STACK = tuple(Frame("/srv/project/train.py", 10 * line, "main", "loss = step(batch)") for line in range(1, 7))
ALL_REDUCE = CollectiveCall("0:0", "nccl", "all_reduce", 1 << 20, "float", "[1048576]", frame=STACK[-1])
WAIT_PROFILE = WaitProfile((0.1,) * 4, 600, tuple(Hotspot(frame, False, 0.1) for frame in STACK[:5]))


def build_agent_info(node_rank, node_count):
    return AgentInfo(
        agent_id=str(node_rank),
        rendezvous_rank=node_rank,
        preferred_node_rank=node_rank,
        host_name=f"node{node_rank}",
        address=AgentAddress(f"127.1.{node_rank // 256}.{node_rank % 256}", 1),
        run_id="none",
        nnodes=str(node_count),
        local_world_size=LOCAL_WORLD_SIZE,
        role="default",
    )


class SimulatedNode:
    """A `MonitoredNode` with healthy workers."""

    status = NodeStatus()

    def __init__(self, ranks=range(0)):
        self.ranks = ranks
        self.status_changes = Publisher()

    async def collect_worker_states(self, history_length, dump_stacks):
        observation = WorkerObservation(
            rank=0,
            state="working",
            frame=STACK[-1],
            stack=STACK,
            calls=(ALL_REDUCE,) if history_length else (),
            operations=tuple(Operation(0, index, True, 1.8e9 + 0.25) for index in range(history_length)),
            wait_profile=WAIT_PROFILE,
        )
        return [replace(observation, rank=rank) for rank in self.ranks]

    async def collect_failures(self, extended_wait):
        return []


class SimulatedFollower(SimulatedNode):
    """Implements `FollowerApi`."""

    def __init__(self, connection, is_root_cause):
        super().__init__()
        self.connection = connection
        self.is_root_cause = is_root_cause

    def enqueue_command(self, command):
        if isinstance(command, EndCommand):
            self.connection.close()
        else:
            self.ranks = command.assignment.ranks

    def publish_event(self, event):
        pass

    async def collect_failures(self, extended_wait):
        cause_id = "script-error" if self.is_root_cause else "peer-lost"
        priority = FailurePriority.FAILED if self.is_root_cause else FailurePriority.SECONDARY
        evidence = (Evidence("RuntimeError: " + "x" * 200),)
        diagnosis = Diagnosis(
            cause_id, None, "certain", tuple(self.ranks), STACK[-1], evidence, arguments={"error": "RuntimeError"}
        )
        return [FailureCandidate(priority, diagnosis, time.time())]


class SimulatedStore:
    async def restart(self, host, port, serve=True, keys=None):
        return port


async def run_follower(node_rank, node_count, port, should_crash, sent_bytes):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=MAX_MESSAGE_BYTES)
    write = writer.write

    def count_and_write(data):
        sent_bytes.value += len(data)
        write(data)

    writer.write = count_and_write
    connection = Connection(reader, writer)
    connection.notify(bind(HandshakeApi.register, build_agent_info(node_rank, node_count)))
    connection.notify(bind(LeaderApi.report_ready, AttemptState()))
    follower = SimulatedFollower(connection, is_root_cause=node_rank == node_count - 1)
    serve_task = asyncio.create_task(connection.serve(FollowerApi, follower))
    if follower.is_root_cause:
        while not should_crash.value:
            await asyncio.sleep(0.05)
        connection.notify(bind(LeaderApi.report_status, 0, NodeStatus(failed=True)))
    await serve_task


def run_followers(node_count, *arguments):
    async def run_all():
        await asyncio.gather(*(run_follower(node_rank, node_count, *arguments) for node_rank in range(1, node_count)))

    asyncio.run(run_all())


async def run_leader(node_count, healthy_seconds):
    spec = build_job_spec(LaunchParser().parse_command_line([f"--nnodes={node_count}", "train.py"]))
    rendezvous = create_rendezvous_handler(spec.rendezvous, SimulatedStore(), None, Publisher())
    leader = Leader(build_agent_info(0, node_count), node_count, rendezvous, RestartPolicy(spec), AttemptMonitor(spec))

    async def serve_follower(connection):
        await leader.serve_follower(await connection.receive_handshake(HandshakeApi.register, None), connection)

    listener = create_listener("127.0.0.1", 0)
    await start_tcp_server(listener, serve_follower)
    context = multiprocessing.get_context("spawn")
    should_crash, sent_bytes = context.RawValue("b"), context.RawValue("q")
    port = listener.getsockname()[1]
    followers = context.Process(target=run_followers, args=(node_count, port, should_crash, sent_bytes), daemon=True)
    followers.start()

    async def measure_phase(name, awaitable):
        start_time, start_cpu_time, start_bytes = time.perf_counter(), time.process_time(), sent_bytes.value
        result = await awaitable
        wall_seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        megabytes = (sent_bytes.value - start_bytes) / 1e6
        print(f"| {name} | {wall_seconds:.2f} s | {cpu_seconds:.2f} s | {megabytes:.1f} MB |")
        return result

    print(f"{node_count} nodes, {node_count * LOCAL_WORLD_SIZE} ranks\n")
    print(f"| Phase | Wall time | Leader CPU time | Sent to the leader |\n|{' --- |' * 4}")
    assignment = await measure_phase("connect and assign ranks", leader.join(AttemptState()))
    monitor_task = asyncio.create_task(leader.monitor_attempt(assignment, SimulatedNode(assignment.ranks)))
    await measure_phase("healthy job", asyncio.sleep(healthy_seconds))
    should_crash.value = True
    decision = await measure_phase("from a crash to its diagnosis", monitor_task)
    (host,) = decision.result.diagnosis.hosts
    assert host.startswith(f"node{node_count - 1} "), decision
    await asyncio.to_thread(followers.join)
    print(f"\nPeak memory of the leader: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("node_count", type=int, nargs="?", default=2048)
    parser.add_argument(
        "--healthy-seconds",
        type=float,
        default=240,
        help="duration of the healthy phase; the default includes the periodic mismatch and straggler checks",
    )
    options = parser.parse_args()
    raise_open_file_limit()
    asyncio.run(run_leader(options.node_count, options.healthy_seconds))


if __name__ == "__main__":
    main()
