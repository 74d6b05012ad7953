"""The entry point of the agent process."""

from typing import NoReturn

from rankrun.agent.environment import build_shared_environment
from rankrun.agent.spawner import WorkerSpawner
from rankrun.model.spec import JobSpec, UsageError
from rankrun.process.entry_point import run_and_exit
from rankrun.process.manager import ProcessManager
from rankrun.process.signals import SignalHandler


def run_agent(spec: JobSpec) -> NoReturn:
    run_and_exit(_start_agent(spec))


async def _start_agent(spec: JobSpec) -> int:
    signals, process_manager = SignalHandler(spec.signals), ProcessManager()
    spawner = WorkerSpawner(process_manager)
    local_world_size = spec.nproc_per_node if isinstance(spec.nproc_per_node, int) else None
    await spawner.start_preload(spec, build_shared_environment(spec, local_world_size))
    # Imported while the fork server imports torch, and long before a failure, when the disk may be broken.
    from rankrun.agent.agent import Agent

    try:
        agent = Agent(spec, signals, process_manager, spawner)
    except UsageError:
        await process_manager.close()
        raise
    return await agent.run()
