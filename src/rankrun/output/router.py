"""Connects the output streams of one attempt's workers to the console and to log files."""

import asyncio
import logging
import os
import socket
from collections import defaultdict
from concurrent.futures import Executor
from functools import partial
from string import Template

from rankrun.model.diagnoses import Message
from rankrun.model.events import ConsoleMessage, Event, WriteFailed
from rankrun.model.spec import STDERR, STDOUT, JobSpec
from rankrun.output.console import Console, OutputTarget
from rankrun.output.layout import Layout, Route
from rankrun.output.stream import OutputStream
from rankrun.output.tracebacks import TracebackDeduplicator
from rankrun.output.writer import AsyncWriter
from rankrun.utils.publisher import Publisher

_DUPLICATE_BATCH_SECONDS = 1.0

logger = logging.getLogger(__name__)


class OutputRouter:
    def __init__(
        self, spec: JobSpec, layout: Layout, console: Console, file_executor: Executor, events: Publisher[Event]
    ) -> None:
        self.deduplicator = TracebackDeduplicator(self._record_duplicate)
        self._spec = spec
        self._layout = layout
        self._console = console
        self._file_executor = file_executor
        self._events = events
        self._streams: list[OutputStream] = []
        self._file_writers: dict[str, AsyncWriter | None] = {}
        self._duplicate_ranks: dict[int, list[int]] = defaultdict(list)
        """By the rank that first printed the traceback."""
        self._unsubscribe = console.broken_pipes.subscribe(self._propagate_broken_pipe)

    def open_streams(self, local_rank: int, rank: int) -> tuple[dict[int, OutputStream], dict[int, int]]:
        """Return a worker's streams and their write ends, by descriptor. The caller closes the write ends."""
        routes, targets = self._layout.routes[local_rank], self._console.targets
        stdout, stdout_end = self._open_stream(STDOUT, routes[STDOUT], local_rank, rank)
        if targets[STDOUT] is targets[STDERR] and routes[STDOUT] == routes[STDERR]:
            stderr, stderr_end = stdout, os.dup(stdout_end)
        else:
            stderr, stderr_end = self._open_stream(STDERR, routes[STDERR], local_rank, rank)
        return {STDOUT: stdout, STDERR: stderr}, {STDOUT: stdout_end, STDERR: stderr_end}

    def copy_window_size(self) -> None:
        for stream in self._streams:
            stream.copy_window_size()

    async def close(self) -> None:
        self._unsubscribe()
        for stream in self._streams:
            stream.read_available()
            stream.close()
        self._console.flush()
        self._report_duplicates()
        for writer in filter(None, self._file_writers.values()):
            await writer.drain()
            os.close(writer.descriptor)

    def _open_stream(self, descriptor: int, route: Route, local_rank: int, rank: int) -> tuple[OutputStream, int]:
        file = self._open_file(route.file) if route.file else None
        target = self._console.targets[descriptor] if route.console or (route.file and not file) else None
        is_terminal = bool(target and target.is_terminal)
        is_stderr = target is self._console.targets[STDERR]
        rewrite = partial(self.deduplicator.rewrite, rank, is_terminal) if is_stderr else bytes
        stream = OutputStream(target, self._format_prefix(local_rank, rank) if route.prefixed else b"", rewrite)
        stream.file = file
        filters, filtered_path = (
            self._spec.logs.duplicate_filters[descriptor],
            self._layout.filtered_log_paths.get(descriptor),
        )
        if filters and filtered_path and (filtered_file := self._open_file(filtered_path)) and route.prefixed:
            stream.duplicate = filtered_file, tuple(map(os.fsencode, filters))
        self._streams.append(stream)
        # As under torchrun, a worker with --tee has no terminal, which keeps color codes out of its log file.
        return stream, stream.open(is_terminal and not route.prefixed)

    def _format_prefix(self, local_rank: int, rank: int) -> bytes:
        template = Template(self._spec.logs.prefix or "[${role_name}${local_rank}]:")
        names = {"role_name": self._spec.role, "hostname": socket.gethostname()}
        return os.fsencode(template.safe_substitute(names, local_rank=local_rank, rank=rank))

    def _open_file(self, path: str) -> AsyncWriter | None:
        def report_error(error: OSError) -> None:
            logger.debug("Failed to write %s: %r", path, error)
            self._events.publish(WriteFailed(path, error.strerror or str(error)))

        if path not in self._file_writers:
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                self._file_writers[path] = AsyncWriter(descriptor, self._file_executor, report_error)
            except OSError as error:
                self._file_writers[path] = None
                report_error(error)
        return self._file_writers[path]

    def _propagate_broken_pipe(self, target: OutputTarget) -> None:
        for stream in self._streams:
            if stream.target is target and not stream.file:
                stream.close()

    def _record_duplicate(self, rank: int, first_rank: int) -> None:
        if not self._duplicate_ranks:
            asyncio.get_running_loop().call_later(_DUPLICATE_BATCH_SECONDS, self._report_duplicates)
        self._duplicate_ranks[first_rank].append(rank)

    def _report_duplicates(self) -> None:
        while self._duplicate_ranks:
            first_rank, ranks = self._duplicate_ranks.popitem()
            message = Message("same_traceback", {"ranks": tuple(ranks), "first": (first_rank,)})
            self._events.publish(ConsoleMessage(message))
