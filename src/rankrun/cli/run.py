"""`rankrun [flags] SCRIPT [args]`, and the legacy launcher: converts the parsed flags to a `JobSpec` and runs it."""

import argparse
import os
import sys
import uuid
from copy import copy

from rankrun.cli import flags, schedulers
from rankrun.cli.parser import LaunchParser
from rankrun.model.diagnoses import Message
from rankrun.model.spec import STDERR, STDOUT, JobSpec, LogSpec, RendezvousSpec, UsageError, get_timeout_key

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_DEFAULT_SHUTDOWN_TIMEOUT_SECONDS = 30


def main(argv: list[str], legacy: bool = False) -> int:
    parser = LaunchParser(legacy)
    try:
        spec = build_job_spec(parser.parse_command_line(argv), legacy)
    except UsageError as error:
        parser.error(str(error))
    from rankrun.agent.main import run_agent

    run_agent(spec)


def check_working_directory() -> None:
    try:
        os.getcwd()
    except OSError:
        raise UsageError("the working directory no longer exists") from None


def build_job_spec(options: argparse.Namespace, legacy: bool = False) -> JobSpec:
    check_working_directory()
    if options.script is None:
        raise UsageError("missing SCRIPT; for example: rankrun --nproc-per-node 4 train.py")
    if options.no_python and options.module:
        raise UsageError("--no-python and --module cannot be used together")
    if options.run_path and options.module:
        raise UsageError("--run-path and --module cannot be used together")
    rendezvous = _build_rendezvous_spec(options)
    return JobSpec(
        command=("rankrun.launch" if legacy else "rankrun", *sys.argv[1:]),
        script=options.script,
        arguments=(*(_build_legacy_arguments(options) if legacy else ()), *options.arguments),
        as_module=options.module,
        no_python=options.no_python and not options.run_path,
        run_path=options.run_path,
        start_method=options.start_method,
        nproc_per_node=options.nproc_per_node,
        role=options.role,
        rendezvous=rendezvous,
        logs=LogSpec(
            directory=options.log_dir or None,
            redirects=options.redirects,
            tee=options.tee,
            console_ranks=options.local_ranks_filter,
            duplicate_filters={STDOUT: options.duplicate_stdout_filters, STDERR: options.duplicate_stderr_filters},
            plugin=None if options.logs_specs == "default" else options.logs_specs,
            event_handler=options.event_log_handler,
            prefix=options.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
        ),
        max_restarts=options.max_restarts,
        monitor_interval=options.monitor_interval,
        numa_binding=options.numa_binding,
        signals=options.signals_to_handle,
        shutdown_timeout=_DEFAULT_SHUTDOWN_TIMEOUT_SECONDS
        if options.shutdown_timeout is None
        else options.shutdown_timeout,
        virtual_local_rank=options.virtual_local_rank,
        report_path=options.report,
        stall_notice_seconds=options.stall_notice,
        hang_timeout_seconds=options.hang_timeout or None,
        warm_start=options.warm_start == "auto",
        backend=options.backend,
        share_gpus=options.share_gpus,
        shrink_on_oom=options.shrink_on_oom,
        auto_fix=options.auto_fix,
        pdb=options.pdb,
        lang=options.lang,
        unused_flag_notices=_build_unused_flag_notices(options, rendezvous),
    )


def _build_rendezvous_spec(options: argparse.Namespace) -> RendezvousSpec:
    raw_endpoint = options.rdzv_endpoint
    has_custom_syntax = options.rdzv_backend not in _DEFAULT_PORTS or options.rdzv_conf.get("store_type") == "file"
    options = copy(options)
    options.rdzv_endpoint = ("", None) if has_custom_syntax else _parse_endpoint(raw_endpoint)
    options.node_rank = options.node_rank if "node-rank" in options.specified_flags else None
    schedulers.apply_scheduler_defaults(options)
    min_nodes, max_nodes = options.nnodes
    backend, (host, port), run_id = options.rdzv_backend, options.rdzv_endpoint, options.rdzv_id
    if options.standalone and min_nodes > 1:
        raise UsageError(f"--standalone runs a single node, but --nnodes requires {min_nodes}")
    if max_nodes > 1 and port == 0:
        raise UsageError("a multi-node rendezvous cannot use port 0; specify a port in --rdzv-endpoint")
    for name in options.rdzv_conf.keys() & {get_timeout_key(backend), "last_call_timeout"}:
        if not options.rdzv_conf[name].isdecimal():
            raise UsageError(f"--rdzv-conf {name} must be an integer number of seconds")
    if options.standalone or (backend == "static" and max_nodes == 1 and not host and options.master_port is None):
        backend, host, port, run_id = "c10d", "localhost", 0, ""
        min_nodes = max_nodes = 1
    elif backend == "static":
        if host and port is None:
            raise UsageError(f"--rdzv-endpoint {host} requires a port with the static backend, as in {host}:29500")
        if not host:
            host, port = options.master_addr.strip("[]"), options.master_port
        options.node_rank = options.node_rank or 0
        if options.node_rank >= max_nodes:
            raise UsageError(
                f"--node-rank {options.node_rank} is outside the range 0 to {max_nodes - 1} for --nnodes {max_nodes}"
            )
        min_nodes = max_nodes
    elif backend not in _DEFAULT_PORTS:
        from importlib.metadata import entry_points

        if not entry_points(group="torchrun.handlers", name=backend):
            raise UsageError(f"--rdzv-backend {backend} is not {', '.join(_DEFAULT_PORTS)} or an installed plugin")
    return RendezvousSpec(
        min_nodes=min_nodes,
        max_nodes=max_nodes,
        backend=backend,
        host=host or "localhost",
        port=_DEFAULT_PORTS.get(backend, 0) if port is None else port,
        run_id=run_id or str(uuid.uuid4()),
        settings=options.rdzv_conf,
        node_rank=options.node_rank,
        local_address=options.local_addr,
        raw_endpoint=raw_endpoint,
    )


def _parse_endpoint(text: str) -> tuple[str, int | None]:
    try:
        return flags.parse_endpoint(text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--rdzv-endpoint: {error}") from None


def _build_legacy_arguments(options: argparse.Namespace) -> list[str]:
    """Return the --local-rank argument that torch.distributed.launch passes to the script."""
    if options.use_env:
        return []
    if options.no_python:
        raise UsageError("--no-python requires --use-env")
    from rankrun.script_analysis.arguments import detect_local_rank_flag

    return [detect_local_rank_flag(options.script, options.module) + "=${local_rank}"]


def _build_unused_flag_notices(options: argparse.Namespace, rendezvous: RendezvousSpec) -> tuple[Message, ...]:
    """Return a notice for each flag that was set to a non-default value but has no effect on this job."""
    tee_streams = {stream for stream in (STDOUT, STDERR) for choice in options.tee.choices if choice & stream}
    is_static, is_single_node = rendezvous.backend == "static", rendezvous.max_nodes == 1
    missing_prerequisites = {
        "start-method": not options.run_path and "--run-path",
        "duplicate-stdout-filters": STDOUT not in tee_streams and "--tee 1",
        "duplicate-stderr-filters": STDERR not in tee_streams and "--tee 2",
        "rdzv-conf": is_single_node and "--nnodes > 1",
        "rdzv-backend": is_single_node and rendezvous.backend not in ("static", "c10d") and "--nnodes > 1",
        "node-rank": options.node_rank and is_single_node and "--nnodes > 1",
        "master-port": not is_static and "--rdzv-backend static",
    }
    if options.shrink_on_oom:
        from rankrun.recovery.remedies import find_flag_values

        missing_prerequisites["shrink-on-oom"] = (
            not find_flag_values(options.arguments, options.shrink_on_oom) and f"{options.shrink_on_oom} N"
        )
    defaults = {flag.name: flag.default for flag in (*flags.TORCHRUN_FLAGS, *flags.RANKRUN_FLAGS)}
    notices = [
        Message("unused_flag", {"flag": f"--{name}", "needs": prerequisite})
        for name, prerequisite in missing_prerequisites.items()
        if prerequisite
        and name in options.specified_flags
        and getattr(options, name.replace("-", "_")) != defaults[name]
    ]
    if options.exit_barrier_timeout is not None:
        notices.append(Message("unused_exit_barrier_timeout"))
    return tuple(notices)
