"""The c10d, etcd and plugin backends: torch's rendezvous handler runs in a service process and assigns the ranks.

Beside torch's state, nodes send heartbeats to a roster in the backend's store. The roster names the waiting nodes
in notices, and detects a node with a different `--nnodes`.
"""

import asyncio
import importlib.util
import logging
from collections.abc import Awaitable, Callable

from rankrun.cluster import endpoint
from rankrun.cluster.protocol import AgentAddress, AgentInfo
from rankrun.cluster.rendezvous.handler import (
    FIRST_REQUEST_TIMEOUT_SECONDS,
    RendezvousHandler,
    RendezvousInfo,
    decode_address,
    diagnose_nnodes_mismatch,
    encode_address,
)
from rankrun.cluster.store import StoreServer, uses_agent_store
from rankrun.host.network import ConnectFailure
from rankrun.model.attempts import NodeNotNeeded, StartupError
from rankrun.model.diagnoses import Diagnosis, Evidence, Message, MessageArgument
from rankrun.model.events import Event
from rankrun.model.spec import RendezvousSpec, UsageError
from rankrun.rpc.protocol import RpcError, bind
from rankrun.rpc.subprocess_client import SubprocessClient
from rankrun.services.rendezvous_api import RendezvousApi, RoundResult
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.formatting import format_names
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import get_loop_time

_HEARTBEAT_INTERVAL_SECONDS = 2.0
_EMPTY_JOB_TIMEOUT_SECONDS = 60.0
_CLOSE_TIMEOUT_SECONDS = 3.0
_REJOIN_LAST_CALL_SECONDS = 5.0
"""Shorter than torch's default, because the nodes of a previous round are all running already."""
_MAX_ROSTER_ENTRY_COUNT = 256

logger = logging.getLogger(__name__)


class DynamicRendezvousHandler(RendezvousHandler):
    connect_timeout_seconds = 20.0
    reconnect_timeout_seconds = 2.0

    def __init__(
        self,
        spec: RendezvousSpec,
        worker_store: StoreServer,
        spawn_service: Callable[[], Awaitable[SubprocessClient]],
        events: Publisher[Event],
    ) -> None:
        if spec.backend.startswith("etcd") and not importlib.util.find_spec("etcd"):
            raise UsageError(f"--rdzv-backend {spec.backend} needs python-etcd: pip install python-etcd")
        super().__init__(spec, worker_store, spawn_service, events)
        self._c10d_store = StoreServer(spawn_service, events)
        self._agent: AgentInfo | None = None
        self._has_torch_handler = False
        self._last_round = RoundResult()
        """The last round that included this node; its `node_count` is 0 if there was none."""
        self._heartbeat_time: float | None = None
        self._is_spare = False

    @property
    def _is_connected(self) -> bool:
        return self._has_torch_handler and self._service is not None and self._service.is_alive

    async def start(self) -> None:
        """Serve the c10d store, unless another agent on the endpoint's machine has bound its port first."""
        spec = self.spec
        if spec.backend == "c10d" and endpoint.is_network_endpoint(spec) and await endpoint.may_serve_c10d(spec):
            try:
                await self._c10d_store.restart(endpoint.get_bind_host(spec), spec.port)
                self.hosts_store = True
            except StartupError:
                if "is_host" in spec.settings:
                    raise
                logger.info("Not serving the c10d store: port %d is in use", spec.port)

    async def join_round(self, agent: AgentInfo, expected_node_count: int, is_round_over: bool) -> RendezvousInfo:
        self._agent = agent
        if not self._is_connected:
            await self._connect_backend()
        if await self._call_service(bind(RendezvousApi.is_closed)):
            raise self._build_closed_error(is_unused_spare=self._is_spare)
        self._heartbeat_time = None
        await self._send_heartbeat()
        await self._start_round(expected_node_count, is_round_over)
        result = await self._wait_for_round()
        if result.error_type in ("RendezvousGracefulExitError", "RendezvousClosedError"):
            raise self._build_closed_error(is_unused_spare=not self._last_round.node_count)
        if result.error_type:
            self._has_torch_handler = False
            raise RpcError(f"{result.error_type}: {result.error_text}")
        logger.info("Rendezvous round %s is complete", result.round_id)
        self._last_round, self._is_spare, self._heartbeat_time = result, False, None
        return RendezvousInfo(result.rank, result.node_count)

    def needs_new_round(self) -> bool:
        return True

    async def publish_leader_address(self, address: AgentAddress) -> None:
        await self._call_service(bind(RendezvousApi.publish_leader_address, encode_address(address)))
        await self._send_heartbeat(is_leader=True)

    async def fetch_leader_address(self) -> AgentAddress:
        return decode_address(await self._call_service(bind(RendezvousApi.fetch_leader_address)))

    async def open_worker_store(self) -> int:
        return await self._worker_store.restart(endpoint.get_bind_host(self.spec), 0, uses_agent_store(self.spec))

    def get_worker_store_host(self, first_agent: AgentInfo) -> str:
        return first_agent.address.host

    async def count_joining_nodes(self) -> int:
        with log_and_suppress(logger, "count the waiting nodes", RpcError):
            await self._ensure_connected()
            await self._send_heartbeat(is_leader=True)
            waiting_count = await self._call_service(bind(RendezvousApi.count_waiting_nodes))
            if await self._call_service(bind(RendezvousApi.get_round_id)) != self._last_round.round_id:
                # After an outage the backend considers this round expired, and new nodes would start a second job.
                waiting_count = await self._count_active_nodes()
                if waiting_count >= self.spec.min_nodes:
                    return waiting_count
            return waiting_count if self._last_round.node_count < self.spec.max_nodes else 0
        return 0

    async def is_partitioned(self) -> bool:
        return await self._probe_endpoint() is not None

    async def wait_for_job_end(self) -> None:
        """Return when the rendezvous is closed, or has had no nodes for `_EMPTY_JOB_TIMEOUT_SECONDS`."""
        active_time = get_loop_time()
        while get_loop_time() - active_time < _EMPTY_JOB_TIMEOUT_SECONDS:
            with log_and_suppress(logger, "poll the rendezvous", RpcError):
                await self._ensure_connected()
                if await self._call_service(bind(RendezvousApi.is_closed)):
                    return
                if await self._count_active_nodes():
                    active_time = get_loop_time()
            await asyncio.sleep(1)
        logger.info("The rendezvous has had no nodes for %g s", _EMPTY_JOB_TIMEOUT_SECONDS)

    async def close(self) -> None:
        if self._has_torch_handler:
            logger.info("Closing rendezvous %s", self.spec.run_id)
            with log_and_suppress(logger, "close the rendezvous", RpcError):
                await self._call_service(bind(RendezvousApi.close_rendezvous), _CLOSE_TIMEOUT_SECONDS)

    def _check_endpoint_failure(self, failure: ConnectFailure) -> None:
        if self._is_spare and failure == "refused" and self.spec.backend == "c10d":
            logger.info("The c10d store has exited, so the job has ended without this spare node")
            raise NodeNotNeeded

    async def _start_service(self) -> SubprocessClient:
        service = await super()._start_service()
        self._has_torch_handler = False
        return service

    async def _ensure_connected(self) -> None:
        if not self._is_connected:
            if failure := await self._probe_endpoint():
                raise RpcError(f"{self.endpoint}: {failure}")
            await self._connect_backend()

    async def _connect_backend(self) -> None:
        """Create torch's handler in a new service process."""
        assert self._agent
        spec = self.spec
        logger.info("Connecting to the %s rendezvous at %s", spec.backend, self.endpoint)
        if self._service:
            self._service.close()
        parameters = {
            **spec.settings,
            **({"is_host": "0"} if spec.backend == "c10d" else {}),  # `start` serves that store
            "backend": spec.backend,
            "endpoint": self.endpoint,
            "run_id": spec.run_id,
            "min_nodes": spec.min_nodes,
            "max_nodes": spec.max_nodes,
            "local_addr": self._agent.address.host,
        }
        self._has_torch_handler, self._heartbeat_time = False, None
        try:
            await self._call_service(bind(RendezvousApi.connect_backend, parameters), FIRST_REQUEST_TIMEOUT_SECONDS)
        except RpcError as error:
            if spec.backend.startswith("etcd") and "404" in str(error):
                diagnosis = Diagnosis(
                    "rendezvous-unreachable",
                    "etcd-without-v2",
                    "certain",
                    evidence=(Evidence(str(error)),),
                    arguments={"address": self.endpoint},
                )
                raise StartupError(diagnosis) from None
            if error.error_type in ("ValueError", "TypeError"):
                raise UsageError(f"--rdzv-conf: {error}") from None
            raise
        self._has_torch_handler = True

    async def _start_round(self, expected_node_count: int, is_round_over: bool) -> None:
        previous = self._last_round
        shortens_last_call = previous.node_count and "last_call_timeout" not in self.spec.settings
        last_call_seconds = _REJOIN_LAST_CALL_SECONDS if shortens_last_call else None
        if 2 * expected_node_count < previous.node_count:
            # After a partition, the minority must not complete the round before the majority has joined.
            expected_node_count = previous.node_count
        await self._call_service(
            bind(RendezvousApi.start_round, previous.round_id, is_round_over, expected_node_count, last_call_seconds)
        )

    async def _wait_for_round(self) -> RoundResult:
        self.deadline.postpone_report()
        while not (result := await self._call_service(bind(RendezvousApi.poll_round, timeout_seconds=1))):
            await self._send_heartbeat()
            if self.deadline.is_report_due:
                reason = await self._describe_wait()
                self._is_spare = reason.key == "waiting_as_spare"
                if self._is_spare:  # a spare waits for as long as the job runs
                    self.deadline.extend_timeout()
                self.deadline.report_wait(reason, "too-few-joined")
        return result

    def _build_closed_error(self, is_unused_spare: bool) -> Exception:
        logger.info("Rendezvous %s is closed: is_unused_spare=%s", self.spec.run_id, is_unused_spare)
        if is_unused_spare:
            return NodeNotNeeded()
        return StartupError(
            Diagnosis("rendezvous-unreachable", "id-finished", "certain", arguments={"id": self.spec.run_id})
        )

    async def _send_heartbeat(self, is_leader: bool = False) -> None:
        """Refresh this node's roster entry if it is due. Raises StartupError if a live node's `--nnodes` differs."""
        assert self._agent
        if self._heartbeat_time is not None and get_loop_time() - self._heartbeat_time < _HEARTBEAT_INTERVAL_SECONDS:
            return
        agent = self._agent
        call = bind(RendezvousApi.send_heartbeat, agent.agent_id, agent.name, agent.nnodes, is_leader)
        first_timestamps: dict[str, float] = {}
        while conflict := await self._call_service(call):
            # Only a second heartbeat proves that the node is alive. It may have been stopped to correct this flag.
            if first_timestamps.setdefault(conflict.agent_id, conflict.timestamp) != conflict.timestamp:
                logger.info("%s has --nnodes %s", conflict.name, conflict.nnodes)
                raise StartupError(diagnose_nnodes_mismatch(agent.nnodes, conflict.nnodes, conflict.name), 2)
            await asyncio.sleep(0.5)
        self._heartbeat_time = get_loop_time()

    async def _list_waiting_nodes(self) -> list[str]:
        max_count = min(_MAX_ROSTER_ENTRY_COUNT, 4 * self.spec.max_nodes)
        return await self._call_service(bind(RendezvousApi.list_waiting_nodes, max_count))

    async def _count_active_nodes(self) -> int:
        """Return the size of the running round, or else the number of waiting nodes."""
        running_count = await self._call_service(bind(RendezvousApi.count_running_nodes))
        return running_count or len(await self._list_waiting_nodes())

    async def _describe_wait(self) -> Message:
        spec = self.spec
        if running_count := await self._call_service(bind(RendezvousApi.count_running_nodes)):
            key = "waiting_as_spare" if running_count >= spec.max_nodes else "waiting_to_join"
            return Message(key, {"nodes": running_count, "id": spec.run_id})
        names = await self._list_waiting_nodes()
        arguments: dict[str, MessageArgument] = {
            "address": self.endpoint,
            "id": spec.run_id,
            "expected": spec.min_nodes,
        }
        if not names:  # a plugin may have no store for the roster
            return Message("waiting_for_rendezvous", arguments)
        arguments |= {"joined": len(names), "names": format_names(names), "max_nodes": spec.max_nodes}
        if len(names) < spec.min_nodes:
            return Message("waiting_for_nodes", arguments)
        return Message("waiting_for_more" if len(names) < spec.max_nodes else "waiting_for_backend", arguments)
