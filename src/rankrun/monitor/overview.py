"""Builds the overview of a running job for `rankrun ps`."""

import time

from rankrun.causes.formatting import describe_diagnosis
from rankrun.diagnosis.hang.analysis import diagnose_hang
from rankrun.diagnosis.stragglers import STRAGGLER_CASE, diagnose_stragglers
from rankrun.host import memory
from rankrun.model.diagnoses import Language
from rankrun.model.observations import WorkerObservation
from rankrun.model.overview import JobOverview, LastCollective, WorkerOverview
from rankrun.model.report import Report
from rankrun.monitor.job_monitor import MIN_HISTORY_LENGTH
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.monitor.worker_monitor import WorkerMonitor

_MIN_HANG_SECONDS = 3.0


async def build_overview(node: NodeMonitor | None, report: Report, lang: Language) -> JobOverview:
    assert report.run
    if not (node and report.attempts and node.pids):
        return JobOverview(report.run, last_notice=report.notices[-1].text if report.notices else "")
    observations = await node.collect_worker_states(MIN_HISTORY_LENGTH, dump_stacks=True)
    observations.sort(key=lambda observation: observation.rank)
    monitors = {monitor.worker.global_rank: monitor for monitor in node.worker_monitors}
    hang_cause, straggler, attempt = report.cause, diagnose_stragglers(observations), report.attempts[-1]
    reported_straggler = None
    if len(observations) < node.world_size:  # only the leader observes the whole job, and it has sent its notices here
        causes = [notice.cause for notice in reversed(report.notices) if notice.time > attempt.start_time]
        reported_straggler = next((cause for cause in causes if cause and cause.case == STRAGGLER_CASE), None)
    elif not hang_cause and (hang := diagnose_hang(observations)) and hang.stall_seconds >= _MIN_HANG_SECONDS:
        hang_cause = describe_diagnosis(hang.diagnosis, lang)
    return JobOverview(
        report.run,
        attempt.index,
        time.time() - attempt.start_time,
        node.world_size,
        tuple(_build_worker_overview(item, monitors[item.rank]) for item in observations if item.rank in monitors),
        hang_cause,
        describe_diagnosis(straggler, lang) if straggler else reported_straggler,
    )


def _build_worker_overview(observation: WorkerObservation, monitor: WorkerMonitor) -> WorkerOverview:
    worker = monitor.worker
    snapshot = None if observation.state in ("silent", "stopped", "unseen", "gone") else worker.connection.snapshot
    operations = [operation for operation in observation.operations if operation.time]
    collective = None
    if operations:
        # On NCCL the worker may have enqueued more operations behind the one that blocks it.
        operation = next((item for item in operations if not item.done), operations[-1])
        name = observation.calls[operation.call_index].name
        collective = LastCollective(name, operation.sequence_number, time.time() - operation.time, operation.done)
    return WorkerOverview(
        rank=worker.global_rank,
        pid=worker.pid,
        state=observation.state,
        exit_code=worker.exit_code,
        idle_seconds=round(observation.idle_seconds, 1),
        location=observation.awaited_frame or observation.frame,
        stack=snapshot.stack if snapshot else monitor.dumped_stack,
        threads=tuple(thread.stack for thread in snapshot.threads) if snapshot else (),
        collective=collective,
        memory=memory.read_resident_bytes(worker.pid) if worker.exit_code is None else 0,
    )
