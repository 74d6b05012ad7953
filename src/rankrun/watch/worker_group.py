"""The workers of one attempt of the watched command, added as they register."""

import os
from functools import partial

from msgspec.structs import replace

from rankrun.model.events import Event
from rankrun.model.observations import NodeStatus, WorkerObservation
from rankrun.model.snapshots import WorkerIdentity
from rankrun.model.spec import MonitorConfig
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.monitor.worker import Worker
from rankrun.output.stream import OutputStream
from rankrun.process.manager import wait_for_exits
from rankrun.process.termination import signal_processes, start_termination
from rankrun.utils.publisher import Publisher
from rankrun.watch.worker import ExternalWorker


class ExternalWorkerGroup(NodeMonitor):
    def __init__(self, config: MonitorConfig, first_identity: WorkerIdentity, events: Publisher[Event]) -> None:
        script, *arguments = first_identity.argv or ("",)
        config = replace(config, script=script, arguments=tuple(arguments), no_python=not os.path.isfile(script))
        super().__init__(config, 0, max(1, first_identity.world_size), events)
        self._external_workers: list[ExternalWorker] = []
        self._job_key = first_identity.job_key, first_identity.world_size
        self._is_complete = self._is_stopped = False
        self._ambiguous_ranks: set[int] = set()
        """Ranks under which two live processes have registered."""

    @property
    def status(self) -> NodeStatus:
        """The group is not finished before `mark_complete`, because more workers may register."""
        status = super().status
        return replace(status, finished=self._is_complete and not status.failed)

    @property
    def pids(self) -> dict[int, int]:
        for worker in self._external_workers:
            worker.update_peak_memory()
        return super().pids

    @property
    def has_guessed_exit_code(self) -> bool:
        return any(item.has_guessed_exit_code and not item.was_stopped_by_launcher for item in self._external_workers)

    async def collect_worker_states(self, history_length: int, dump_stacks: bool) -> list[WorkerObservation]:
        """Omit any process that may not be the real worker. With a rank missing, no hang is diagnosed."""
        live_origins = {worker.origin for worker in self._external_workers if worker.exit_code is None}
        non_worker_ranks = {
            worker.global_rank
            for worker in self._external_workers
            if worker.is_non_worker_process and worker.origin not in live_origins
        }
        observations = await super().collect_worker_states(history_length, dump_stacks)
        return [item for item in observations if item.rank not in non_worker_ranks | self._ambiguous_ranks]

    def prepare_registration(self, identity: WorkerIdentity, pid: int) -> bool:
        """Remove the processes that `pid` supersedes, and return whether it can join this group.

        One job may follow another on the same port, and a worker's variables reach every Python process near it.
        """
        if not self._can_register(identity):
            for worker in [worker for worker in self._external_workers if worker.may_be_superseded_by(pid)]:
                self._remove_worker(worker)
        if (existing := self._find_worker(identity)) and existing.exit_code is None:
            self._ambiguous_ranks.add(identity.rank)
        elif existing and existing.is_non_worker_process and self.pids:
            self._remove_worker(existing)
        return self._can_register(identity)

    def is_superseded_by(self, identity: WorkerIdentity) -> bool:
        """Return whether `identity` belongs to the next attempt."""
        return not self.pids or bool((existing := self._find_worker(identity)) and existing.exit_code is not None)

    def register_worker(self, identity: WorkerIdentity, pid: int, streams: dict[int, OutputStream]) -> ExternalWorker:
        worker = ExternalWorker(identity, pid, streams, lambda: any(peer.exit_code for peer in self.workers))
        self._external_workers.append(worker)
        self.add_worker(worker)
        return worker

    def mark_complete(self) -> None:
        self._is_complete = True
        self.status_changes.publish(None)

    async def terminate_workers(self, grace_seconds: float) -> None:
        """Terminate only the workers. Their launcher reacts as to any failure, for example by restarting them."""
        wait_for_exit = partial(wait_for_exits, [worker.process for worker in self.workers])
        await start_termination(
            lambda number: signal_processes(self.pids.values(), number), wait_for_exit, grace_seconds
        )

    def stop(self) -> None:
        self._is_stopped = True
        super().stop()

    def _can_register(self, identity: WorkerIdentity) -> bool:
        """No worker joins a process group after one of its members has finished."""
        has_finished = any(item.exit_code == 0 and not item.is_non_worker_process for item in self._external_workers)
        return self._is_same_job(identity) and not self._find_worker(identity) and not has_finished

    def _is_same_job(self, identity: WorkerIdentity) -> bool:
        return (identity.job_key, identity.world_size) == self._job_key

    def _find_worker(self, identity: WorkerIdentity) -> ExternalWorker | None:
        workers = self._external_workers if self._is_same_job(identity) else []
        return next((worker for worker in workers if worker.global_rank == identity.rank), None)

    def _remove_worker(self, worker: ExternalWorker) -> None:
        self._external_workers.remove(worker)
        self.worker_monitors = [monitor for monitor in self.worker_monitors if monitor.worker is not worker]

    def _handle_exit(self, worker: Worker) -> None:
        if not self._is_stopped and worker in self.workers:  # otherwise another process has its rank by now
            super()._handle_exit(worker)
