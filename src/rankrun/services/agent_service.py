"""The service process: implements `AgentServiceApi`, and the rendezvous of a multi-node job."""

import inspect
import os
import signal
import socket
import sys
from importlib import import_module, metadata
from typing import Any, NoReturn

from rankrun.rpc.channel import serve_requests
from rankrun.services.rendezvous import RendezvousService
from rankrun.services.tcp_store import start_store_server


class AgentService(RendezvousService):
    def __init__(self) -> None:
        super().__init__()
        self._store: Any = None
        self._timer_server: Any = None
        self._logs_specs: Any = None

    def open_store(self, listener: int, host: str, port: int, keys: dict[str, str]) -> None:
        self._store = start_store_server(listener, host, port)
        for key, value in keys.items():
            self._store.set(key, value)

    def close_store(self) -> None:
        self._store = None

    def count_devices(self, kind: str) -> int:
        from torch.distributed.run import determine_local_world_size

        return int(determine_local_world_size(kind))

    def get_cpus_near_gpus(self, mode: str, gpu_count: int) -> list[list[int]]:
        binding = import_module("torch.numa.binding")
        get_cpus, options = binding._get_logical_cpus_to_bind_to, binding.NumaOptions(binding.AffinityMode(mode))
        keyword = "gpu_index" if "gpu_index" in inspect.signature(get_cpus).parameters else "device_index"
        return [sorted(get_cpus(numa_options=options, **{keyword: index})) for index in range(gpu_count)]

    def plan_logs(self, plugin: str, settings: dict[str, Any], variables: list[dict[str, str]]) -> dict[str, Any]:
        from torch.distributed.elastic.multiprocessing import Std

        if self._logs_specs is None:
            entry_points = metadata.entry_points(group="torchrun.logs_specs", name=plugin)
            if not entry_points:
                raise ValueError(f"no installed package has {plugin!r} in the entry-point group torchrun.logs_specs")
            self._logs_specs = next(iter(entry_points)).load()(
                log_dir=settings["directory"],
                local_ranks_filter=set(settings["console_ranks"]) or None,
                **{name: dict(enumerate(map(Std, settings[name]))) for name in ("redirects", "tee")},
            )
        destinations = self._logs_specs.reify(dict(enumerate(variables)))
        return {**vars(destinations), "variables": variables}

    def start_timer_server(self, path: str, run_id: str) -> None:
        from torch.distributed.elastic.timer import FileTimerServer

        if self._timer_server is None:
            self._timer_server = FileTimerServer(path, run_id, max_interval=0.1)
            self._timer_server.start()


def serve(descriptor: int) -> NoReturn:
    # Workers need the store while they save a checkpoint, even if a scheduler signals every process of the job.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        serve_requests(socket.socket(fileno=descriptor), AgentService())
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
