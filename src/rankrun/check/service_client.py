"""The client of the check service, the child process that imports torch."""

import os
import socket
from collections.abc import Callable
from typing import TypeVar

from rankrun.check.all_reduce import AllReduceGroup, select_worst_result
from rankrun.process.manager import ProcessManager
from rankrun.process.service import spawn_service
from rankrun.rpc.protocol import Call, FileDescriptor, RpcError, RpcTimeoutError, bind
from rankrun.services.check_interface import AllReduceResult, CheckServiceApi, CudaDevices, TorchBuild

_R = TypeVar("_R")

MIN_IMPORT_TIMEOUT_SECONDS = 120.0
"""The first import of torch from a network mount can take a minute."""
_RESPONSE_GRACE_SECONDS = 30.0
"""The service enforces each timeout itself, and then needs time to kill its child processes."""
_SERVICE_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "services", "check_service.py")


class CheckServiceClient:
    """Starts the service. A failed request returns a result with `error` set, or an empty result if it timed out."""

    def __init__(self, process_manager: ProcessManager, timeout_seconds: float) -> None:
        self._client = spawn_service(process_manager, _SERVICE_PATH, env={**os.environ, "OMP_NUM_THREADS": "1"})
        self._timeout_seconds = timeout_seconds

    async def get_torch_build(self) -> TorchBuild:
        timeout_seconds = max(MIN_IMPORT_TIMEOUT_SECONDS, self._timeout_seconds)
        call = bind(CheckServiceApi.get_torch_build)
        return await self._request(call, timeout_seconds, lambda error: TorchBuild(error=error))

    async def list_cuda_devices(self) -> CudaDevices:
        timeout_seconds = self._timeout_seconds + _RESPONSE_GRACE_SECONDS
        call = bind(CheckServiceApi.list_cuda_devices, self._timeout_seconds)
        return await self._request(call, timeout_seconds, lambda error: CudaDevices(error=error))

    async def run_all_reduce(
        self, group: AllReduceGroup, listener: socket.socket | None, environment: dict[str, str]
    ) -> AllReduceResult:
        """Return the worst result of this node's ranks. The node with rank 0 passes the store's `listener`."""
        timeout_seconds = self._timeout_seconds + _RESPONSE_GRACE_SECONDS
        call = bind(
            CheckServiceApi.run_all_reduce,
            FileDescriptor(listener.fileno()) if listener else None,
            group.backend,
            group.world_size,
            group.ranks,
            group.store_address,
            environment,
            self._timeout_seconds,
        )
        results = await self._request(call, timeout_seconds, lambda error: [AllReduceResult(error=error)])
        return select_worst_result(results)

    async def _request(self, call: Call[_R], timeout_seconds: float, make_error_result: Callable[[str], _R]) -> _R:
        try:
            return await self._client.request(call, timeout_seconds)
        except RpcTimeoutError:  # the client has logged it
            return make_error_result("")
        except RpcError as error:
            return make_error_result(f"{error.error_type}: {error}" if error.error_type else str(error))
