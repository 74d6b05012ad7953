"""The RPC interface of the check service. `rankrun check` imports this, and never the implementation."""

from typing import Literal, Protocol

from msgspec import Struct

from rankrun.rpc.protocol import FileDescriptor

Backend = Literal["gloo", "nccl"]


class TorchBuild(Struct, frozen=True):
    """With neither `version` nor `error`, the import timed out."""

    version: str = ""
    cuda: str = ""
    hip: str = ""
    backends: tuple[str, ...] = ()
    nccl: str = ""
    error: str = ""


class CudaDevices(Struct, frozen=True):
    """The devices that the CUDA runtime exposes. With neither `completed` nor `error`, initialization timed out."""

    capabilities: tuple[tuple[int, int], ...] = ()
    architectures: tuple[str, ...] = ()
    """The architectures that torch was compiled for."""
    completed: bool = False
    error: str = ""


class AllReduceResult(Struct, frozen=True):
    """The result on one rank. With neither `completed` nor `error`, the rank timed out in `stage`."""

    rank: int = 0
    stage: Literal["device", "store", "connect", "transfer", "result"] = "device"
    bytes_per_second: int = 0
    loss_ratio: float = 0.0
    """The fraction of TCP segments that were lost."""
    completed: bool = False
    error: str = ""


class CheckServiceApi(Protocol):
    """The checks that need torch."""

    def get_torch_build(self) -> TorchBuild: ...

    def list_cuda_devices(self, timeout_seconds: float) -> CudaDevices: ...

    def run_all_reduce(
        self,
        listener: FileDescriptor | None,
        backend: Backend,
        world_size: int,
        ranks: tuple[int, ...],
        store_address: tuple[str, int],
        environment: dict[str, str],
        timeout_seconds: float,
    ) -> list[AllReduceResult]:
        """Run one process for each of `ranks`, and return their results. Rank 0 serves the store on `listener`."""
