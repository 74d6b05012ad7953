"""Starts workers and services: from the fork server if the script cannot detect that, or else in fresh interpreters."""

import asyncio
import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rankrun.agent.environment import build_arguments, build_command, list_worker_variable_names
from rankrun.forkserver.interface import ForkServerApi
from rankrun.model.report import StartInfo
from rankrun.model.spec import STDERR, STDOUT, JobSpec
from rankrun.process.manager import ChildProcess, ProcessManager
from rankrun.process.service import spawn_service
from rankrun.rpc.channel import create_channel
from rankrun.rpc.protocol import Call, FileDescriptor, RpcError, bind
from rankrun.rpc.subprocess_client import SubprocessClient
from rankrun.script_analysis.import_prefix import PreloadStep
from rankrun.script_analysis.preload_plan import PreloadPlan
from rankrun.utils.errors import log_and_suppress
from rankrun.worker.bootstrap import ForkServerConfig, WorkerConfig, add_bootstrap_config

_SERVICE_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "services", "agent_service.py")
_FORK_TIMEOUT_SECONDS = 20.0
_ENVIRON_PADDING_BYTES = 2048
"""Reserved in the fork server's initial environment block, where each worker writes its own variables."""

logger = logging.getLogger(__name__)


class WorkerSpawner:
    def __init__(self, process_manager: ProcessManager) -> None:
        self.start_info = StartInfo("fresh", "")
        self._process_manager = process_manager
        self._plan: PreloadPlan | None = None
        self._environment: dict[str, str] = {}
        self._fork_server: SubprocessClient | None = None
        self._required_preload: asyncio.Task[str] | None = None

    async def start_preload(self, spec: JobSpec, environment: dict[str, str]) -> None:
        """Start a fork server and request the import of torch, unless the current one is still valid.

        `environment` holds the variables that all workers share.
        """
        previous_plan = self._plan
        plan = self._plan = previous_plan if previous_plan and not previous_plan.is_outdated() else PreloadPlan(spec)
        if previous_plan:
            if self._fork_server and not self._fork_server.is_alive:
                logger.info("Replacing the fork server, which has exited")
            elif environment == self._environment and previous_plan.is_equivalent(plan):
                return
            else:
                logger.info("The environment or the script's imports changed; choosing the start mode again")
        self.close()
        self._environment = environment
        if plan.fresh_start_reason:
            self._set_start_info(StartInfo("fresh", plan.fresh_start_reason))
            return
        self.start_info = StartInfo("fresh", "")
        self._fork_server = self._spawn_fork_server(spec)
        self._required_preload = asyncio.create_task(self._preload(spec, plan, plan.required_steps, is_optional=False))
        await asyncio.sleep(0)  # lets the task send its request before the caller blocks on its own imports

    async def finish_preload(self, spec: JobSpec, environment: dict[str, str]) -> None:
        """Like `start_preload`, but also wait for every import, and set `start_info`."""
        await self.start_preload(spec, environment)
        if self._plan and self._required_preload:
            required_preload, self._required_preload = self._required_preload, None
            try:
                start_info = await self._run_plan(spec, self._plan, required_preload)
            except RpcError as error:
                start_info = StartInfo("fresh", f"the fork server failed to preload: {error}")
            self._set_start_info(start_info)
            if start_info.mode == "fresh":
                self.close()

    async def spawn_worker(
        self,
        spec: JobSpec,
        local_rank: int,
        worker_environment: dict[str, str],
        output_descriptors: dict[int, int],
        bootstrap_config: WorkerConfig,
        cpus: Sequence[int],
    ) -> ChildProcess:
        """Start one worker, with `worker_environment` added to the shared variables. Empty `cpus` means all CPUs."""
        if self._fork_server and self._fork_server.is_alive:
            arguments = build_arguments(spec, local_rank)
            start_reader, start_writer = os.pipe()
            call = bind(
                ForkServerApi.fork_worker,
                FileDescriptor(output_descriptors[STDOUT]),
                FileDescriptor(output_descriptors[STDERR]),
                FileDescriptor(start_reader),
                worker_environment,
                None if arguments == build_arguments(spec, 0) else arguments,
                dict(bootstrap_config),
            )
            try:
                process = self._process_manager.adopt(await self._request_fork(call))
                os.write(start_writer, b"\0")
                return process
            except RpcError as error:
                self._set_start_info(StartInfo("fresh", f"the fork server failed to fork: {error}"))
            finally:
                os.close(start_reader)
                os.close(start_writer)
        with _use_cpu_affinity(cpus):
            return self._process_manager.spawn(
                build_command(spec, local_rank),
                env=add_bootstrap_config({**self._environment, **worker_environment}, bootstrap_config),
                stdout=output_descriptors[STDOUT],
                stderr=output_descriptors[STDERR],
            )

    async def spawn_service(self) -> SubprocessClient:
        """Start a process that serves `AgentServiceApi`. Forking it saves an import of torch."""
        if self._fork_server:
            client_end, server_end = create_channel()
            with server_end, log_and_suppress(logger, "fork a service", RpcError):
                pid = await self._request_fork(bind(ForkServerApi.fork_service, FileDescriptor(server_end.fileno())))
                process = self._process_manager.adopt(pid, is_service=True)
                return SubprocessClient(client_end, lambda: self._process_manager.kill_service(process))
            client_end.close()
        return spawn_service(self._process_manager, _SERVICE_SCRIPT)

    def reset(self) -> None:
        """Kill the fork server, and make the next `start_preload` analyze the script again."""
        self.close()
        self._plan = None

    def close(self) -> None:
        """Kill the fork server. Processes that it forked keep running."""
        if self._required_preload:
            self._required_preload.cancel()
        if self._fork_server:
            self._fork_server.close()
        self._fork_server = self._required_preload = None

    def _set_start_info(self, start_info: StartInfo) -> None:
        self.start_info = start_info
        preloaded = ", ".join(start_info.preloaded) or "nothing"
        logger.info("Start mode: %s (%s); preloaded %s", start_info.mode, start_info.reason, preloaded)

    def _spawn_fork_server(self, spec: JobSpec) -> SubprocessClient:
        client_end, server_end = create_channel()
        with server_end:
            config = ForkServerConfig(fork_server_descriptor=server_end.fileno(), padding=" " * _ENVIRON_PADDING_BYTES)
            # Python records at startup whether stdout and stderr are seekable. A worker's are not, so use a pipe.
            process = self._process_manager.spawn(
                build_command(spec, 0),
                is_service=True,
                env=add_bootstrap_config(self._environment, config),
                pass_fds=[server_end.fileno()],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        return SubprocessClient(client_end, lambda: self._process_manager.kill_service(process))

    async def _run_plan(self, spec: JobSpec, plan: PreloadPlan, required_preload: asyncio.Task[str]) -> StartInfo:
        """Wait for `required_preload`, then preload as many of the optional steps as are safe."""
        dynamo = plan.dynamo_preload  # parses the project while the fork server imports torch
        if unsafe_reason := await required_preload:
            return StartInfo("fresh", unsafe_reason)
        completed_steps, reason = list(plan.required_steps), "nothing before these imports can change how they load"
        for steps in plan.optional_batches:
            if unsafe_reason := await self._preload(spec, plan, steps):
                reason += f"; {steps[-1][1]} was not preloaded: {unsafe_reason}"
                break
            completed_steps += steps
        if dynamo:
            # A library that was not preloaded may import torch._dynamo before the script sets these variables.
            pending = [
                step[1] for step in dynamo.steps if step[0] in ("set", "default") and step not in completed_steps
            ]
            if unsafe_reason := await self._preload(spec, plan, dynamo.steps, dynamo.forbidden_variables + pending):
                logger.info("Not preloading torch._dynamo: %s", unsafe_reason)
            else:
                completed_steps += dynamo.steps
        modules = dict.fromkeys(step[1] for step in completed_steps if step[0] == "import")
        return StartInfo("warm", reason, tuple(modules))

    async def _preload(
        self,
        spec: JobSpec,
        plan: PreloadPlan,
        steps: list[PreloadStep],
        forbidden_variables: Sequence[str] = (),
        is_optional: bool = True,
    ) -> str:
        """Run `steps` in the fork server. Return why they are unsafe, or an empty string."""
        assert self._fork_server
        variables = [*forbidden_variables, *list_worker_variable_names(spec)]
        call = bind(ForkServerApi.preload, steps, variables, plan.project_path, is_optional)
        result = await self._fork_server.request(call)
        for message in result.log_messages:
            logger.debug("Fork server, preloading %s: %s", steps[-1][1], message)
        return result.unsafe_reason

    async def _request_fork(self, call: Call[int]) -> int:
        """Return the PID of the forked process. If the fork itself fails, kill the fork server."""
        fork_server = self._fork_server
        assert fork_server
        try:
            return await fork_server.request(call, _FORK_TIMEOUT_SECONDS)
        except RpcError as error:
            if error.error_type:  # a timeout alone may mean that it is busy with a preload
                fork_server.close()
            raise


@contextmanager
def _use_cpu_affinity(cpus: Sequence[int]) -> Iterator[None]:
    """Bind the calling thread to `cpus`, if there are any, so that a child process inherits that affinity."""
    original_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or original_cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cpus)
