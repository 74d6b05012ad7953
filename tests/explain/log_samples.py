"""Log fragments in the exact format of the programs that print them."""

import textwrap

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PEER_LOST = "RuntimeError: [pair.cc:553] Connection closed by peer [10.0.0.2]:4000"
MISSING_FILE = "FileNotFoundError: [Errno 2] No such file or directory: '数据/训练集.txt'"
BANNER = "W0102 03:00:00.000000 7 run.py:874] Setting OMP_NUM_THREADS environment variable for each process to be 1\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***\n"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.\n"


def add_prefix(prefix, text):
    return textwrap.indent(text, prefix, lambda line: True)


def make_traceback(error, rank=None, outermost_function="<module>"):
    text = f"""\
Traceback (most recent call last):
  File "/job/train.py", line 90, in {outermost_function}
    main()
  File "/job/train.py", line 41, in main
    step(batch)
  File "/env/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1750, in _call_impl
    return forward_call(*args, **kwargs)
{error}
"""
    return text if rank is None else add_prefix(f"[rank{rank}]: ", text)


def make_caught_traceback(error):
    return make_traceback(error, outermost_function="attempt")


def make_steps(count=10, first_step=0):
    return "".join(f"2025-01-02 03:00:00 INFO step {step} loss 0.5\n" for step in range(first_step, first_step + count))


def make_filler(count):
    return "INFO loading another shard\n" * count


def make_exit_line(exit_code, local_rank):
    return f"E0102 03:04:05.000000 7 api.py:874] failed (exitcode: {exit_code}) local_rank: {local_rank} (pid: 9)\n"


def make_summary(
    exit_code, rank, host="gpu1", local_world_size=8, traceback_field="To enable traceback see: the manual"
):
    """Return torchrun's output after a rank fails, including its failure summary."""
    return f"""{make_exit_line(exit_code, rank % local_world_size)}\
Traceback (most recent call last):
  File "/env/bin/torchrun", line 8, in <module>
    sys.exit(main())
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
------------------------------------------------------------
Failures:
  <NO_OTHER_FAILURES>
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  time      : 2025-01-02_03:04:05
  host      : {host}
  rank      : {rank} (local_rank: {rank % local_world_size})
  exitcode  : {exit_code} (pid: 9)
  error_file: <N/A>
  traceback : {add_prefix("  ", traceback_field).strip()}
============================================================
"""


def make_timeout(rank, operation="ALLREDUCE", element_count=64):
    start = f"[rank{rank}]:[E102 03:04:05.000000000 ProcessGroupNCCL.cpp:616]"
    return (
        f"{start} [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=12, OpType={operation},"
        f" NumelIn={element_count}, NumelOut={element_count}, Timeout(ms)=600000) ran for 600020 milliseconds.\n"
        f"{start} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Exception (either an error or timeout) detected by"
        " watchdog at work: 12, last enqueued NCCL work: 12, last completed NCCL work: 11.\n"
    )


def make_dump_signal(rank, count):
    return (
        f"[rank{rank}]:[E102 03:04:05.000000000 ProcessGroupNCCL.cpp:1743] [PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
        " Received a dump signal due to a collective timeout from rank 0 and we will try our best to dump the debug"
        f" info. Last enqueued NCCL work: {count}, last completed NCCL work: {count}.\n"
    )
