"""Renders the output of `rankrun ps`. Workers with the same state and source location share a row."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankrun.causes.formatting import format_message, format_ranks
from rankrun.model.diagnoses import Language
from rankrun.model.exceptions import Frame
from rankrun.model.overview import JobOverview, WorkerOverview
from rankrun.model.report import Cause
from rankrun.report.terminal import escape_control_characters, format_localized_duration, shorten_path, truncate_text
from rankrun.utils.formatting import format_size

_COLUMNS = ("ranks", "state", "line", "collective", "memory", "gpu")
_STATE_STYLES = {"working": "green", "waiting": "", "loading": "", "gone": "dim", "debugging": "cyan"}
_MIN_DISPLAYED_IDLE_SECONDS = 3.0
_MAX_SOURCE_LENGTH = 60


def render_overview(jobs: Sequence[JobOverview], lang: Language, show_stacks: bool) -> RenderableType:
    parts = [part for job in jobs for part in (Text(), *_render_job(job, lang, show_stacks))]
    return Group(*parts[1:]) if parts else Text(format_message("ps_no_jobs", lang))


def _render_job(job: JobOverview, lang: Language, show_stacks: bool) -> Iterator[RenderableType]:
    yield Text.assemble((job.run.id, "bold"), "  ", escape_control_characters(shlex.join(job.run.command)))
    if job.attempt is None:
        yield Text(escape_control_characters(job.last_notice or format_message("ps_starting", lang)), "yellow")
        return
    counts = {"local_count": len(job.ranks), "world_size": job.world_size, "number": job.attempt + 1}
    yield Text(
        format_message("ps_attempt", lang, age=format_localized_duration(job.age_seconds, lang), **counts), "dim"
    )
    for key, cause, style in (("ps_hang", job.hang, "bold red"), ("ps_straggler", job.straggler, "bold yellow")):
        if cause:
            yield Text.assemble((format_message(key, lang), style), _format_cause(cause, job))
    yield _render_table(job, lang)
    if show_stacks:
        yield from _render_stacks(job, lang)


def _format_cause(cause: Cause, job: JobOverview) -> str:
    location = f" ({_format_location(cause.location, job)})" if cause.location else ""
    return escape_control_characters(" ".join((cause.summary, *cause.details[:1]))) + location


def _render_table(job: JobOverview, lang: Language) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    columns = _COLUMNS if any(worker.gpus for worker in job.ranks) else _COLUMNS[:-1]
    for column in columns:
        table.add_column(format_message(f"ps_{column}", lang), overflow="fold")
    for workers in _group_workers(job.ranks, lambda worker: (worker.state, worker.exit_code, worker.location)):
        first = workers[0]
        state = format_message(f"ps_{first.state}", lang, exit_code=first.exit_code or 0)
        if (idle_seconds := min(worker.idle_seconds for worker in workers)) >= _MIN_DISPLAYED_IDLE_SECONDS:
            state += f" {format_localized_duration(idle_seconds, lang)}"
        gpu_indices = sorted({gpu.index for worker in workers for gpu in worker.gpus})
        gpu_memory = [sum(gpu.memory or 0 for gpu in worker.gpus) for worker in workers]
        cells = (
            Text(format_ranks([worker.rank for worker in workers], lang), "bold"),
            Text(state, _STATE_STYLES.get(first.state, "bold red")),
            _render_frame(first.location, job) if first.location else Text(),
            Text(_format_oldest_collective(workers, lang)),
            Text(_format_max_size([worker.memory for worker in workers])),
            Text(f"{','.join(map(str, gpu_indices))}  {_format_max_size(gpu_memory)}"),
        )
        table.add_row(*cells[: len(columns)])
    return table


def _render_stacks(job: JobOverview, lang: Language) -> Iterator[Text]:
    for workers in _group_workers(job.ranks, lambda worker: (worker.stack, worker.threads)):
        yield Text(f"\n{format_ranks([worker.rank for worker in workers], lang)}", "bold")
        for index, stack in enumerate((workers[0].stack, *workers[0].threads)):
            if index:
                yield Text(f"  {format_message('ps_thread', lang, number=index)}", "dim")
            yield from (Text.assemble("  ", _render_frame(frame, job, verbose=True)) for frame in stack)


def _group_workers(
    workers: Sequence[WorkerOverview], key: Callable[[WorkerOverview], object]
) -> list[list[WorkerOverview]]:
    groups = defaultdict(list)
    for worker in workers:
        groups[key(worker)].append(worker)
    return list(groups.values())


def _format_oldest_collective(workers: Sequence[WorkerOverview], lang: Language) -> str:
    if not (calls := [worker.collective for worker in workers if worker.collective]):
        return ""
    call = max(calls, key=lambda call: call.age_seconds)
    key = "ps_finished_call" if call.finished else "ps_pending_call"
    age = format_localized_duration(call.age_seconds, lang)
    return escape_control_characters(format_message(key, lang, name=call.name, number=call.sequence_number, age=age))


def _render_frame(frame: Frame, job: JobOverview, verbose: bool = False) -> Text:
    source = frame.source if verbose else truncate_text(frame.source, _MAX_SOURCE_LENGTH)
    function = f" in {frame.function}" if verbose else ""
    return Text.assemble(
        (_format_location(frame, job), "cyan"),
        (escape_control_characters(function), "dim"),
        "  ",
        escape_control_characters(source),
    )


def _format_location(frame: Frame, job: JobOverview) -> str:
    return escape_control_characters(f"{shorten_path(frame.file, job.run.working_directory)}:{frame.line}")


def _format_max_size(sizes: Sequence[int]) -> str:
    """Format the largest size, prefixed with "≤" if the sizes differ. Return "" if all are 0."""
    smallest, largest = format_size(min(sizes)), format_size(max(sizes))
    return "" if not max(sizes) else largest if smallest == largest else f"≤ {largest}"
