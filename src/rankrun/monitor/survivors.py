"""Kills the NCCL workers that outlive a failed attempt because they cannot run their SIGTERM handlers."""

import asyncio
import logging
import signal

from rankrun.model.observations import WorkerObservation
from rankrun.monitor.job_monitor import MIN_HISTORY_LENGTH
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.process.termination import signal_processes
from rankrun.utils.errors import log_and_suppress

_POLL_INTERVAL_SECONDS = 0.6

logger = logging.getLogger(__name__)


async def kill_blocked_survivors(node: NodeMonitor) -> None:
    """Call after the stop signal of a failed attempt. A Python handler cannot run inside a CUDA wait.

    The workers are killed only if two consecutive observations show all of them blocked on other ranks.
    """
    with log_and_suppress(logger, "kill the blocked workers", Exception):
        previous_hashes = None
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            progress_hashes = await _collect_blocked_progress_hashes(node)
            if progress_hashes and progress_hashes == previous_hashes:
                logger.info("Killing ranks %s, which are blocked on NCCL", sorted(progress_hashes))
                signal_processes(node.pids.values(), signal.SIGKILL)
                return
            previous_hashes = progress_hashes


async def _collect_blocked_progress_hashes(node: NodeMonitor) -> dict[int, int] | None:
    """Return the progress hashes by rank, or None if any running worker may still make progress."""
    if not node.status.blocked:
        return None
    observations = await node.collect_worker_states(MIN_HISTORY_LENGTH, dump_stacks=False)
    running_ranks = set(node.pids)
    running = [observation for observation in observations if observation.rank in running_ranks]
    if not all(map(_is_blocked_on_nccl, running)):
        return None
    return {observation.rank: observation.progress_hash for observation in running}


def _is_blocked_on_nccl(observation: WorkerObservation) -> bool:
    """`NodeStatus.blocked` is also true during a slow kernel, after which the handler does run."""
    return observation.uses_nccl and (observation.is_blocked or observation.has_left)
