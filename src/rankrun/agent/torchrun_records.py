"""The records that torchrun leaves for surrounding systems: its error file, and `--event-log-handler` events."""

import json
import logging
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from rankrun.model.attempts import AttemptResult, RankAssignment
from rankrun.model.spec import JobSpec
from rankrun.monitor.worker import Worker
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)


def copy_error_file(workers: Sequence[Worker], result: AttemptResult) -> None:
    """If the agent has a TORCHELASTIC_ERROR_FILE, copy to it what `@record` wrote, preferring the root cause's."""
    if not (destination := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    root_cause_ranks = result.diagnosis.ranks if result.diagnosis else ()
    for worker in sorted(workers, key=lambda worker: worker.global_rank not in root_cause_ranks):
        with log_and_suppress(logger, f"copy {worker.error_file}", OSError, ValueError, TypeError, KeyError):
            record = json.loads(Path(worker.error_file).read_bytes())
            if isinstance(record["message"], dict):
                record["message"]["errorCode"] = worker.exit_code
            Path(destination).write_text(json.dumps(record))
            return


def format_events(
    spec: JobSpec, assignment: RankAssignment, workers: Sequence[Worker], result: AttemptResult, run_seconds: float
) -> str:
    """Return one event per worker and one for the agent, as torch's `console` handler prints them."""

    def format_event(state: str, worker: Worker | None) -> str:
        details: dict[str, object] = {
            "group_world_size": assignment.node_count,
            "entry_point": os.path.basename(spec.script),
        }
        if worker:
            details.update(local_rank=[worker.global_rank - assignment.first_rank], exit_code=[worker.exit_code])
        metadata = {
            "run_id": spec.rendezvous.run_id,
            "global_rank": worker and worker.global_rank,
            "group_rank": assignment.node_rank,
            "worker_id": worker and str(worker.process.pid),
            "role": spec.role,
            "hostname": socket.gethostname(),
            "state": state,
            "total_run_time": int(run_seconds),
            "rdzv_backend": spec.rendezvous.backend,
            "raw_error": result.diagnosis.arguments.get("error") if result.diagnosis and state == "FAILED" else None,
            "metadata": json.dumps(details),
            "agent_restarts": assignment.state.restart_count,
        }
        source = "WORKER" if worker else "AGENT"
        event = {"name": f"torchelastic.worker.status.{state}", "source": source, "timestamp": int(time.time())}
        return json.dumps({**event, "metadata": metadata}) + "\n"

    states: dict[int | None, str] = {0: "SUCCEEDED", -result.stop_signal: "TERMINATED"}
    lines = [format_event(states.get(worker.exit_code, "FAILED"), worker) for worker in workers]
    return "".join(lines) + format_event("SUCCEEDED" if result.outcome == "succeeded" else "FAILED", None)
