"""Derives the multi-node flags that the user omitted from the environment of `srun` or `mpirun`."""

import argparse
import ipaddress
import logging
import os
import re
from typing import NamedTuple
from zlib import crc32

from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)

_PORT_RANGE = range(20000, 29000)
"""Below torch's default ports and Linux's ephemeral port range."""
_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0
"""Slurm uses step ids from this value up for the batch script and salloc's shell."""


class Allocation(NamedTuple):
    node_count: int
    node_rank: int
    job_id: str
    host: str
    host_is_node_0: bool


def apply_scheduler_defaults(options: argparse.Namespace) -> None:
    """Set the node count, node rank, endpoint and run id in `options`, unless the user specified them."""
    given, allocation = options.specified_flags, _detect_slurm_allocation() or _detect_mpi_allocation()
    if not allocation or options.standalone or ("nnodes" in given and options.nnodes[1] == 1):
        return
    has_endpoint = bool(given & {"rdzv-endpoint", "master-addr"})
    if not (has_endpoint or allocation.host):
        return
    if "nnodes" not in given:
        # Tasks with an explicit loopback endpoint are independent single-node jobs.
        if has_endpoint and (options.rdzv_endpoint[0] or options.master_addr) in ("localhost", "127.0.0.1"):
            return
        options.nnodes = allocation.node_count, allocation.node_count
    logger.info("Using scheduler defaults from %s", allocation)
    if "node-rank" not in given:
        options.node_rank = allocation.node_rank
    if not has_endpoint:
        port = options.master_port or _PORT_RANGE[crc32(allocation.job_id.encode()) % len(_PORT_RANGE)]
        options.rdzv_endpoint = allocation.host, None if options.rdzv_backend.startswith("etcd") else port
        if not allocation.host_is_node_0 and "rdzv-backend" not in given:
            options.rdzv_backend = "c10d"
    if "rdzv-id" not in given and options.rdzv_backend != "static":
        options.rdzv_id = allocation.job_id


def parse_first_host(host_list: str) -> str:
    """Return the first host of a Slurm host list such as `gpu[08-11,15],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", host_list).partition(",")[0]


def _detect_slurm_allocation() -> Allocation | None:
    """Detect a multi-node step with one task per node. With more tasks per node, the tasks are the workers."""
    with log_and_suppress(logger, "detect a Slurm step", KeyError, ValueError):
        node_count, task_count, step_id, node_rank = (
            int(os.environ[f"SLURM_{name}"]) for name in ("STEP_NUM_NODES", "STEP_NUM_TASKS", "STEP_ID", "NODEID")
        )
        under_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ  # the step's tasks are then mpirun's daemons
        if node_count == task_count > 1 and step_id < _FIRST_RESERVED_STEP_ID and not under_mpirun:
            job_id = f"slurm-{os.environ['SLURM_JOB_ID']}.{step_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
            return Allocation(node_count, node_rank, job_id, parse_first_host(os.environ["SLURM_STEP_NODELIST"]), True)
    return None


def _detect_mpi_allocation() -> Allocation | None:
    """Detect an Open MPI job. Its endpoint is mpirun's host, the only host that Open MPI reports to every task."""
    with log_and_suppress(logger, "detect an Open MPI job", KeyError, ValueError):
        node_count, node_rank = int(os.environ["OMPI_COMM_WORLD_SIZE"]), int(os.environ["OMPI_COMM_WORLD_RANK"])
        namespace = os.environ["PMIX_NAMESPACE"]
        is_single_host = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == str(node_count)
        if node_count > 1:
            host = "localhost" if is_single_host else _find_mpirun_host(namespace)
            return Allocation(node_count, node_rank, f"mpi-{namespace}", host, False)
    return None


def _find_mpirun_host(namespace: str) -> str:
    """Return mpirun's host name or, for Open MPI 4, one of its addresses, preferably on a subnet of this node."""
    if match := re.fullmatch(r"prterun-(.+)-\d+@\d+", namespace):  # Open MPI 5
        return match[1]
    import psutil

    match = re.search(r"tcp://([\d.,]+):", os.environ.get("OMPI_MCA_orte_hnp_uri", ""))  # noqa: SIM112
    addresses = match[1].split(",") if match else [""]
    local_networks = [
        ipaddress.ip_network(f"{entry.address}/{entry.netmask}", strict=False)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if "." in (entry.netmask or "") and not re.match("lo|docker|virbr", name)
    ]
    for address in filter(None, addresses):
        if any(ipaddress.ip_address(address) in network for network in local_networks):
            return address
    return addresses[0]
