"""Discovers the other nodes of a job and selects the leader, behind one interface for all backends."""

from collections.abc import Awaitable, Callable

from rankrun.cluster.rendezvous.dynamic import DynamicRendezvousHandler
from rankrun.cluster.rendezvous.handler import RendezvousHandler
from rankrun.cluster.rendezvous.static import StaticRendezvousHandler
from rankrun.cluster.store import StoreServer
from rankrun.model.events import Event
from rankrun.model.spec import RendezvousSpec
from rankrun.rpc.subprocess_client import SubprocessClient
from rankrun.utils.publisher import Publisher


def create_rendezvous_handler(
    spec: RendezvousSpec,
    worker_store: StoreServer,
    spawn_service: Callable[[], Awaitable[SubprocessClient]],
    events: Publisher[Event],
) -> RendezvousHandler:
    handler_class = StaticRendezvousHandler if spec.backend == "static" else DynamicRendezvousHandler
    return handler_class(spec, worker_store, spawn_service, events)
