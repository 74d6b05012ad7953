"""Works out each worker's variables, log files and CPUs, using the service process for the flags that need torch."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple, TypeVar

from rankrun.agent.environment import build_job_variables, build_worker_variables
from rankrun.cluster.store import StoreServer
from rankrun.model.attempts import RankAssignment
from rankrun.model.spec import JobSpec, UsageError
from rankrun.output.layout import Layout, build_layout, convert_plugin_layout
from rankrun.rpc.protocol import Call, RpcError, bind
from rankrun.runs.session import RunSession
from rankrun.services.interfaces import AgentServiceApi

_R = TypeVar("_R")


class WorkerPlan(NamedTuple):
    """The lists are indexed by local rank."""

    layout: Layout
    variables: list[dict[str, str]]
    cpus: list[list[int]]


class WorkerPlanner:
    def __init__(self, session: RunSession, store: StoreServer) -> None:
        self._session = session
        self._store = store
        self._temporary_timer_file: Path | None = None

    async def count_devices(self, kind: str) -> int:
        return await self._request(f"--nproc-per-node {kind}", bind(AgentServiceApi.count_devices, kind))

    async def plan_workers(self, spec: JobSpec, assignment: RankAssignment) -> WorkerPlan:
        worker_count = assignment.local_world_size
        variables = [build_worker_variables(spec, assignment, local_rank) for local_rank in range(worker_count)]
        if spec.logs.plugin:
            layout, variables = await self._plan_plugin_logs(spec, spec.logs.plugin, variables)
        else:
            directory = (
                self._session.directory and self._session.directory / f"attempt_{assignment.state.restart_count}"
            )
            layout = build_layout(spec.logs, directory, worker_count)
        timer_variables = await self._start_timer_server(spec)
        for worker_variables, error_file in zip(variables, layout.error_files, strict=True):
            worker_variables.update(timer_variables, TORCHELASTIC_ERROR_FILE=error_file)
        cpus: list[list[int]] = [[]] * worker_count
        if mode := spec.numa_binding:
            gpu_count = spec.shared_gpu_count or worker_count
            gpu_cpus = await self._request("--numa-binding", bind(AgentServiceApi.get_cpus_near_gpus, mode, gpu_count))
            cpus = [gpu_cpus[local_rank % gpu_count] for local_rank in range(worker_count)]
        return WorkerPlan(layout, variables, cpus)

    def close(self) -> None:
        if self._temporary_timer_file:
            self._temporary_timer_file.unlink(missing_ok=True)

    async def _plan_plugin_logs(
        self, spec: JobSpec, plugin: str, variables: list[dict[str, str]]
    ) -> tuple[Layout, list[dict[str, str]]]:
        settings = {
            "directory": spec.logs.directory,
            "console_ranks": sorted(spec.logs.console_ranks),
            "redirects": [spec.logs.redirects.get_streams(local_rank) for local_rank in range(len(variables))],
            "tee": [spec.logs.tee.get_streams(local_rank) for local_rank in range(len(variables))],
        }
        variables = [{**build_job_variables(spec), **worker_variables} for worker_variables in variables]
        destinations = await self._request("--logs-specs", bind(AgentServiceApi.plan_logs, plugin, settings, variables))
        return convert_plugin_layout(destinations), destinations["variables"]

    async def _start_timer_server(self, spec: JobSpec) -> dict[str, str]:
        """Start torch's file timer server if it is enabled, and return the variables that workers need for it."""
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            return {}
        if (path := os.environ.get("TORCHELASTIC_TIMER_FILE")) is None:
            self._temporary_timer_file = Path(tempfile.gettempdir(), f"watchdog_timer_{self._session.run_id}")
            path = str(self._temporary_timer_file)
        await self._request("the file timer", bind(AgentServiceApi.start_timer_server, path, spec.rendezvous.run_id))
        return {"TORCHELASTIC_TIMER_FILE": path}

    async def _request(self, feature: str, call: Call[_R]) -> _R:
        try:
            return await (await self._store.get_service()).request(call)
        except RpcError as error:
            raise UsageError(f"{feature}: {error}") from None
