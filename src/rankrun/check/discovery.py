"""Elects the leader of a multi-node check, and connects to it.

The nodes connect to the job's rendezvous endpoint, so that it is tested. They do not use torch's rendezvous, which
completes only with all nodes present and would consume the job's rendezvous id.
"""

import asyncio
import errno
import importlib.util
import logging
import os
import socket
import time

from rankrun import __version__
from rankrun.check.etcd_key import TTL_SECONDS, EtcdLeaderKey
from rankrun.check.leader import Leader
from rankrun.check.protocol import Handshake
from rankrun.cluster import endpoint
from rankrun.host import network, ports
from rankrun.model.checks import CheckConfig, CheckResult, make_failure, make_pass
from rankrun.model.diagnoses import MessageArgument
from rankrun.model.spec import RendezvousSpec
from rankrun.rpc.connection import TCP_TIMEOUT_SECONDS, Connection, connect_tcp
from rankrun.utils.tasks import wait_for_any
from rankrun.utils.threads import run_with_timeout

_RETRY_INTERVAL_SECONDS = 0.25
_BLOCKING_CALL_TIMEOUT_SECONDS = 5.0

logger = logging.getLogger(__name__)


class EndpointError(Exception):
    """This node cannot join the check. `result` is the failure to report."""

    def __init__(self, case: str, /, **arguments: MessageArgument) -> None:
        self.result = make_failure("endpoint", case, **arguments)


class LeaderDiscovery:
    """For the static and c10d backends: the node that would serve the job's store leads, on the job's port."""

    _UNREACHABLE_CASE = "endpoint_unreachable"

    def __init__(self, config: CheckConfig) -> None:
        self._config = config
        self._rendezvous = config.spec.rendezvous
        self._endpoint = network.format_address(self._rendezvous.host, self._rendezvous.port)
        self._deadline = time.monotonic() + config.join_timeout_seconds
        self.leader_task: asyncio.Task[None] | None = None
        """Set if this node is the leader."""

    async def connect_to_leader(self) -> tuple[Connection, CheckResult]:
        """Return a connection to the leader, which may be this node, and the endpoint's result.

        Retries until the join timeout, since the leader may start last. Raises EndpointError.
        """
        while True:
            host, port = await self._elect_leader()
            address = network.format_address(host, port)
            if connection := await connect_tcp(host, port):
                break
            if time.monotonic() > self._deadline and (failure := await _diagnose_connect_failure(host, port)):
                raise EndpointError(self._UNREACHABLE_CASE, endpoint=address, trouble=failure)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
        version = await connection.receive_handshake(Handshake.announce_version, TCP_TIMEOUT_SECONDS)
        if version is None:
            owner_error = await network.is_local_host(host) and await _diagnose_port_in_use(address, port)
            raise owner_error or EndpointError("endpoint_stranger", endpoint=address)
        if version != __version__:
            connection.close()
            raise EndpointError("leader_other_version", theirs=version, ours=__version__)
        logger.info(
            "Connected to the check's leader at %s, on %s node", address, "this" if self.leader_task else "another"
        )
        return connection, self._make_endpoint_result()

    async def _elect_leader(self) -> tuple[str, int]:
        """Start the leader if this node is eligible, and return the leader's host and port."""
        rendezvous = self._rendezvous
        is_static = rendezvous.backend == "static"
        if not self.leader_task and (
            rendezvous.node_rank == 0 if is_static else await endpoint.may_serve_c10d(rendezvous)
        ):
            try:
                listener = network.create_listener(endpoint.get_bind_host(rendezvous), rendezvous.port)
            except OSError as error:
                # A port in use may belong to the check of another node on this machine.
                if error.errno != errno.EADDRINUSE:
                    raise _make_listen_error(self._endpoint, error) from None
                logger.debug("Not leading the check: port %d is in use", rendezvous.port)
            else:
                self.leader_task = asyncio.create_task(Leader(self._config).run(listener))
        return _get_local_host(rendezvous) if self.leader_task else rendezvous.host, rendezvous.port

    def _make_endpoint_result(self) -> CheckResult:
        case = "endpoint_here" if self.leader_task else "endpoint"
        return make_pass("endpoint", case, endpoint=self._endpoint, port=self._rendezvous.port)


class EtcdLeaderDiscovery(LeaderDiscovery):
    """For the etcd backends: the first node to claim the key leads, on any free port."""

    _UNREACHABLE_CASE = "leader_unreachable"
    _key: EtcdLeaderKey | None = None

    async def connect_to_leader(self) -> tuple[Connection, CheckResult]:
        rendezvous = self._rendezvous
        if not importlib.util.find_spec("etcd"):
            raise EndpointError("etcd_no_client", backend=rendezvous.backend)
        while failure := await _diagnose_connect_failure(rendezvous.host, rendezvous.port):
            if time.monotonic() > self._deadline:
                raise EndpointError("etcd_unreachable", endpoint=self._endpoint, trouble=failure)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
        return await super().connect_to_leader()

    async def _elect_leader(self) -> tuple[str, int]:
        listener = network.create_listener(endpoint.get_bind_host(self._rendezvous), 0)
        local_port = listener.getsockname()[1]
        local_address = f"{await find_public_address(self._rendezvous)} {local_port}"
        try:
            if (leader_address := await self._claim_key(local_address)) == local_address:
                self.leader_task = asyncio.create_task(self._run_leader(listener, local_address))
                return _get_local_host(self._rendezvous), local_port
        finally:
            if not self.leader_task:
                listener.close()
        host, _, port = leader_address.partition(" ")
        if not port.isdecimal():
            raise EndpointError("endpoint_stranger", endpoint=self._endpoint)
        return host, int(port)

    async def _run_leader(self, listener: socket.socket, local_address: str) -> None:
        """Run the leader. Renew the key while nodes can join, and then release it."""
        key, leader = self._key, Leader(self._config)
        assert key
        run_task = asyncio.create_task(leader.run(listener))
        join_task = asyncio.create_task(leader.join_closed.wait())
        while not await wait_for_any(join_task, run_task, timeout=TTL_SECONDS / 3):
            await run_with_timeout(_BLOCKING_CALL_TIMEOUT_SECONDS, lambda: key.claim_leadership(local_address))
        await run_with_timeout(_BLOCKING_CALL_TIMEOUT_SECONDS, lambda: key.release_leadership(local_address))
        await run_task

    async def _claim_key(self, local_address: str) -> str:
        """Return the leader's address. Raises EndpointError."""

        def try_claim() -> str | Exception:
            try:
                self._key = self._key or EtcdLeaderKey(self._rendezvous)
                return self._key.claim_leadership(local_address)
            except Exception as error:  # python-etcd does not wrap the exceptions of urllib3 and ssl
                return error

        result = await run_with_timeout(self._config.timeout_seconds, try_claim)
        if result is None:
            raise EndpointError("etcd_unreachable", endpoint=self._endpoint, trouble="no_answer")
        if isinstance(result, Exception):
            case = "etcd_without_v2" if "404 page" in str(result) else "etcd_error"
            raise EndpointError(case, endpoint=self._endpoint, error=str(result).strip())
        return result

    def _make_endpoint_result(self) -> CheckResult:
        return make_pass("endpoint", "etcd", endpoint=self._endpoint)


async def find_public_address(rendezvous: RendezvousSpec) -> str:
    """Return this node's address for the other nodes. A node with only a loopback address is the endpoint's host."""
    address = await endpoint.find_advertised_address(rendezvous)
    return rendezvous.host if network.is_loopback(address) else address


async def check_single_node_port(rendezvous: RendezvousSpec) -> list[CheckResult]:
    """Check that the port of a single-node job is free. Without an explicit port, the job takes any free one."""
    if rendezvous.backend != "static" or not rendezvous.port:
        return []
    host = rendezvous.host if network.is_loopback(rendezvous.host) else "localhost"
    address = network.format_address(host, rendezvous.port)
    try:
        network.create_listener(host, rendezvous.port).close()
    except OSError as error:
        owner_error = error.errno == errno.EADDRINUSE and await _diagnose_port_in_use(address, rendezvous.port)
        return [(owner_error or _make_listen_error(address, error)).result]
    return [make_pass("endpoint", "port_free", port=rendezvous.port)]


def _get_local_host(rendezvous: RendezvousSpec) -> str:
    return endpoint.get_bind_host(rendezvous) or "127.0.0.1"


def _make_listen_error(address: str, error: OSError) -> EndpointError:
    return EndpointError("endpoint_cannot_listen", endpoint=address, reason=os.strerror(error.errno or 0))


async def _diagnose_port_in_use(address: str, port: int) -> EndpointError | None:
    """Return an error that names the local process that owns `port`, or None if there is no visible owner."""
    if not (owner := await run_with_timeout(_BLOCKING_CALL_TIMEOUT_SECONDS, lambda: ports.find_port_owner(port))):
        return None
    command = os.path.basename(owner.argv[0]) if owner.argv else "?"
    return EndpointError("endpoint_held", endpoint=address, pid=owner.pid, command=command)


async def _diagnose_connect_failure(host: str, port: int) -> str | None:
    """Return the suffix of a `check_trouble_*` message, or None if the connection succeeds."""
    failure = await network.probe_port(host, port)
    return "loopback" if failure == "refused" and await network.resolves_to_loopback(host) else failure
