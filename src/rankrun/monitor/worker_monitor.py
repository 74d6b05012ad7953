"""Tracks one worker's progress from its heartbeats, and builds observations of it."""

import asyncio
import time
from functools import partial

import psutil
from msgspec.structs import replace

from rankrun.diagnosis.crash.candidates import get_active_exception
from rankrun.diagnosis.frames import find_user_frame
from rankrun.diagnosis.hang.observation import build_observation, may_be_blocked, may_be_waiting, summarize_stack
from rankrun.host import activity, gpu_waits, stacks
from rankrun.model.observations import WorkerObservation, WorkerState
from rankrun.model.snapshots import Heartbeat, Snapshot, Stack
from rankrun.monitor.api import TraceMode
from rankrun.monitor.worker import Worker
from rankrun.utils.threads import run_with_timeout

_RESPONSE_TIMEOUT_SECONDS = 1.5
_MAX_LOADER_POLL_NANOSECONDS = 1_000_000
"""A waiting DataLoader wakes periodically to check its worker processes, and uses less CPU time than this."""
_UNCONDITIONAL_TRACE_IDLE_SECONDS = 2
_GPU_WAIT_PROBE_IDLE_SECONDS = 0.9


class WorkerMonitor:
    def __init__(self, worker: Worker, node_rank: int) -> None:
        self.worker = worker
        self._connection = worker.connection
        self._node_rank = node_rank
        self._progress_hash = 0
        self.record_progress()
        worker.connection.heartbeats.subscribe(self._handle_heartbeat)

    def record_progress(self) -> None:
        """Reset the idle time, and discard what was cached during the idle period."""
        self._progress_time = self._cpu_use_time = self._busy_time = self._heartbeat_time = time.monotonic()
        self._stack_snapshot: Snapshot | None = None
        self._trace_snapshot: Snapshot | None = None
        self._activity_sample: activity.ActivitySample | None = None
        self._is_cpu_idle = False
        self._gpu_wait_probe: asyncio.Task[gpu_waits.GpuWaits | None] | None = None
        self._dumped_stacks: dict[int, Stack] = {}

    @property
    def idle_seconds(self) -> float:
        if self.worker.exit_code is not None or not self._connection.is_connected:
            return 0
        if final_snapshot := self._connection.final_snapshot:
            return time.time() - final_snapshot.time
        return (time.monotonic() if self._is_unresponsive else self._heartbeat_time) - self._progress_time

    @property
    def dumped_stack(self) -> Stack:
        return self._dumped_stacks.get(self._connection.pid, ())

    @property
    def may_be_blocked(self) -> bool:
        snapshot = self._stack_snapshot
        return bool(snapshot and not self._is_unresponsive and may_be_blocked(snapshot, self._measure_worker(snapshot)))

    async def is_in_wait(self) -> bool:
        """Return whether the stack may be that of a wait for other ranks. Costs one snapshot per idle period."""
        if not self._stack_snapshot and not self._is_unresponsive:
            progress_time = self._progress_time
            snapshot = await self._connection.request_snapshot(_RESPONSE_TIMEOUT_SECONDS)
            self._stack_snapshot = snapshot if progress_time == self._progress_time else None
        snapshot = self._stack_snapshot
        return snapshot is not None and may_be_waiting(snapshot, self._measure_worker(snapshot))

    async def probe_gpu_waits(self) -> None:
        """Inspect the native code of an idle NCCL worker. Costs one process per idle period."""
        snapshot = self._stack_snapshot
        if snapshot and "nccl" in snapshot.backends and self.idle_seconds >= _GPU_WAIT_PROBE_IDLE_SECONDS:
            if not self._gpu_wait_probe:
                find_waits = partial(gpu_waits.find_gpu_waits, self._connection.pid)
                self._gpu_wait_probe = asyncio.create_task(
                    run_with_timeout(gpu_waits.PROBE_TIMEOUT_SECONDS, find_waits)
                )
            await asyncio.shield(self._gpu_wait_probe)

    def sample_activity(self, process_tree: list[int]) -> None:
        previous_sample, heartbeat = self._activity_sample, self._connection.heartbeat
        ignored_threads = [heartbeat.monitor_thread_id] if heartbeat else []
        ignored_threads += self._gpu_waits.thread_ids if self._gpu_waits else ()
        self._activity_sample = activity.sample_activity(self._connection.pid, process_tree, ignored_threads)
        self._is_cpu_idle = previous_sample is not None and self._activity_sample.is_idle_since(previous_sample)

    async def observe_worker(self, history_length: int, dump_stacks: bool) -> WorkerObservation:
        """With `dump_stacks`, also read from outside what the worker cannot report, at the cost of a process."""
        if self.worker.exit_code is not None or self._connection.final_snapshot:
            return self._observe_exited_worker(history_length)
        snapshot = None if self._is_unresponsive else await self._request_snapshot(with_trace=history_length > 0)
        if snapshot is None:
            return await self._observe_unresponsive_worker(dump_stacks)
        observation = build_observation(snapshot, self._measure_worker(snapshot), history_length)
        if observation.state == "waiting" and dump_stacks:
            find_loop = partial(stacks.find_innermost_loop, observation.stack[:-1] or observation.stack)
            return replace(observation, loop=await run_with_timeout(1, find_loop))
        if snapshot.loader_worker_pid and dump_stacks:
            loader_stack = _trim_to_loader_loop(await self._dump_stack(snapshot.loader_worker_pid))
            return replace(observation, awaited_frame=find_user_frame(loader_stack))
        return observation

    @property
    def _gpu_waits(self) -> gpu_waits.GpuWaits | None:
        return self._gpu_wait_probe.result() if self._gpu_wait_probe and self._gpu_wait_probe.done() else None

    @property
    def _is_unresponsive(self) -> bool:
        request_time = self._connection.request_time
        return request_time is not None and time.monotonic() - request_time > _RESPONSE_TIMEOUT_SECONDS

    def _handle_heartbeat(self, heartbeat: Heartbeat) -> None:
        previous, progress_hash = self._connection.heartbeat, hash((heartbeat.communication_hash, heartbeat.stack_hash))
        if progress_hash != self._progress_hash or previous is None:
            self._progress_hash = progress_hash
            self.record_progress()
            return
        self._heartbeat_time = time.monotonic()
        if used_nanoseconds := heartbeat.cpu_nanoseconds - previous.cpu_nanoseconds:
            self._cpu_use_time = self._heartbeat_time
            if used_nanoseconds > _MAX_LOADER_POLL_NANOSECONDS:
                self._busy_time = self._heartbeat_time
            else:
                self._stack_snapshot = None

    def _measure_worker(self, snapshot: Snapshot | None) -> WorkerObservation:
        """Return the part of an observation that the agent measures itself."""
        heartbeat = self._connection.heartbeat
        wake_time = self._busy_time if snapshot and snapshot.loader_worker_pid else self._cpu_use_time
        return WorkerObservation(
            rank=self.worker.global_rank,
            node_rank=self._node_rank,
            state="working",
            progress_hash=self._progress_hash,
            idle_seconds=self.idle_seconds,
            sleep_seconds=self._heartbeat_time - wake_time,
            is_cpu_idle=self._is_cpu_idle,
            is_in_gpu_wait=self._gpu_waits.blocks_script if self._gpu_waits else None,
            has_process_group=bool(heartbeat and heartbeat.has_process_group),
        )

    async def _request_snapshot(self, with_trace: bool) -> Snapshot | None:
        """Reading the Flight Recorder holds the GIL for tens of milliseconds, so it is read once per idle period."""
        progress_time, cached = self._progress_time, self._trace_snapshot if with_trace and self.idle_seconds else None
        trace_mode: TraceMode = "always" if self.idle_seconds >= _UNCONDITIONAL_TRACE_IDLE_SECONDS else "if_safe"
        if cached or not with_trace:
            trace_mode = "never"
        snapshot = await self._connection.request_snapshot(_RESPONSE_TIMEOUT_SECONDS, trace_mode)
        if snapshot and cached:
            return replace(
                snapshot,
                trace=cached.trace,
                current_call=cached.current_call,
                busy_stream_count=cached.busy_stream_count,
            )
        is_complete = snapshot and snapshot.trace and (trace_mode == "always" or "nccl" not in snapshot.backends)
        if is_complete and progress_time == self._progress_time and self.idle_seconds:
            self._trace_snapshot = snapshot
        return snapshot

    async def _observe_unresponsive_worker(self, dump_stacks: bool) -> WorkerObservation:
        connection = self._connection
        state: WorkerState = "silent" if connection.is_connected else "unseen"
        if activity.read_process_state(connection.pid or self.worker.process.pid) == psutil.STATUS_STOPPED:
            state = "stopped"
        observation = replace(self._measure_worker(None), state=state)
        if dump_stacks and connection.is_connected:
            return replace(observation, **summarize_stack(await self._dump_stack(connection.pid)))
        return observation

    def _observe_exited_worker(self, history_length: int) -> WorkerObservation:
        exit_code, measured = self.worker.exit_code, self._measure_worker(None)
        if not (snapshot := self._connection.final_snapshot):
            return replace(measured, state="gone")
        if get_active_exception(snapshot) and exit_code != 0:
            return build_observation(snapshot, measured, history_length, failed=True)
        call = snapshot.exit_call or snapshot.destroy_call
        return replace(
            build_observation(snapshot, measured, history_length),
            state="gone" if exit_code is not None else "exiting" if self._connection.is_connected else "unseen",
            **summarize_stack(call.stack if call else ()),
        )

    async def _dump_stack(self, pid: int) -> Stack:
        if pid not in self._dumped_stacks:
            stack = await run_with_timeout(stacks.DUMP_TIMEOUT_SECONDS, partial(stacks.dump_stack, pid))
            self._dumped_stacks[pid] = stack or ()
        return self._dumped_stacks.get(pid, ())


def _trim_to_loader_loop(stack: Stack) -> Stack:
    """Drop the frames that a forked DataLoader worker has inherited from its parent."""
    start = next((index for index, frame in enumerate(stack) if frame.function == "_worker_loop"), len(stack))
    return stack[start:]
