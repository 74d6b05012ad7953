import pytest
from explain.helpers import assert_diagnosis, diagnose_texts, parametrize_logs
from explain.log_samples import (
    BANNER,
    MISSING_FILE,
    OOM,
    OOM_KILL,
    PEER_LOST,
    TIME_LIMIT,
    add_prefix,
    make_caught_traceback,
    make_dump_signal,
    make_exit_line,
    make_filler,
    make_steps,
    make_summary,
    make_timeout,
    make_traceback,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.causes.formatting import describe_diagnosis

NAME_ERROR = "NameError: name 'warmup' is not defined"
SIGHUP = "WARNING:torch.distributed.elastic.agent.server.api:Received 1 death signal, shutting down workers\n"
USAGE_ERROR = "train.py: error: unrecognized arguments: --data\n"
TIMEOUTS = "".join(map(make_timeout, (0, 1, 3)))
SPAWN = f"""\
Traceback (most recent call last):
  File "/job/train.py", line 99, in <module>
    mp.spawn(main, nprocs=4)
torch.multiprocessing.spawn.ProcessRaisedException:

-- Process 2 terminated with the following error:
{make_traceback(OOM, outermost_function="_wrap")}"""
RAY = f"""\
Traceback (most recent call last):
  File "/job/drive.py", line 9, in <module>
    ray.get(work)
ray.exceptions.RayTaskError(NameError): \x1b[36mray::Worker.train()\x1b[39m (pid=5, ip=10.0.0.2)
           ^^^^^^^^^^^^
  File "/job/train.py", line 41, in main
    rate = warmup
{NAME_ERROR}
"""
NOTEBOOK = f"""\
NameError                                 Traceback (most recent call last)
Cell In[3], line 1
----> 1 main()

File /job/train.py:41, in main()
     40     raise RuntimeError("CUDA out of memory")
---> 41     rate = warmup

{NAME_ERROR}
"""
FAULT_DUMP = """\
Fatal Python error: Segmentation fault

Current thread 0x01 (most recent call first):
  File "/job/train.py", line 41 in main
  File "/job/train.py", line 90 in <module>
"""


def interleave_lines(*texts):
    return "".join(map("".join, zip(*(text.splitlines(True) for text in texts), strict=True)))


@parametrize_logs(
    secondary_rank_exits_first=(
        make_traceback(PEER_LOST, 0) + make_traceback(NAME_ERROR, 2) + make_summary(1, 0),
        "script-error",
        (2,),
    ),
    oom_after_timeout=(TIMEOUTS + make_traceback(OOM, 2) + make_summary(-6, 0), "cuda-oom", (2,)),
    stale_oom=(make_traceback(OOM, 2) + make_steps(3000) + TIMEOUTS + make_summary(-6, 0), "cuda-oom", (2,)),
    stale_oom_without_traceback=(OOM + "\n" + make_filler(3000) + TIMEOUTS, "cuda-oom", ()),
    abort_after_timeout=(make_timeout(0) + make_summary(-6, 0), "collective-timeout", ()),
    primary_abort=(make_traceback(PEER_LOST, 0) + make_summary(-6, 1), "native-crash", (1,)),
    segfault=(make_traceback(PEER_LOST) + make_summary(-11, 1), "native-crash", (1,)),
    killed=(make_traceback(PEER_LOST, 0) + make_summary(-9, 1), "killed", (1,)),
    killed_then_timeout=(make_summary(-9, 9, "gpu2") + make_timeout(0) + make_summary(-6, 0), "killed", (9,)),
    oom_killer=(make_traceback(PEER_LOST, 0) + make_summary(-9, 1) + OOM_KILL, "host-oom", (1,)),
    killed_by_launcher=(
        make_traceback(NAME_ERROR, 1) + make_exit_line(1, 1) + "srun: error: gpu1: task 0: Killed\n",
        "script-error",
        (1,),
    ),
    exit_without_error_message=(make_traceback(PEER_LOST, 0) + make_summary(3, 1), "peer-lost", (1,)),
    rank_without_output=(
        make_traceback(PEER_LOST, 0) + make_traceback(PEER_LOST, 2) + make_summary(1, 0),
        "peer-lost",
        (1,),
    ),
    time_limit_after_fault=(make_traceback(NAME_ERROR, 1) + TIME_LIMIT, "script-error", (1,)),
    time_limit_after_timeout=(make_timeout(0) + TIME_LIMIT, "collective-timeout", ()),
    errors_after_time_limit=(
        make_steps() + TIME_LIMIT + make_traceback(PEER_LOST, 0) + make_summary(-9, 1),
        "terminated",
        (),
    ),
    sighup=(make_steps() + SIGHUP + make_traceback("EOFError"), "terminated", ()),
    ignored_after_fault=(
        make_traceback(NAME_ERROR) + "Exception ignored in: <function f>\n" + make_caught_traceback(MISSING_FILE),
        "script-error",
        (),
    ),
    old_driver=(
        "RuntimeError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!\n"
        "cuda.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n",
        "cuda-version-mismatch",
        (),
    ),
    wrapper_only=(make_steps() + make_summary(1, 5), "unknown", (5,)),
)
def test_root_cause_is_selected_over_symptoms(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


@parametrize_logs(
    then_script_error=(make_caught_traceback(OOM) + make_steps() + make_traceback(NAME_ERROR, 1), "script-error", (1,)),
    directly_before_script_error=(make_caught_traceback(MISSING_FILE) + make_traceback(NAME_ERROR), "script-error", ()),
    then_timeout=(make_caught_traceback(OOM) + make_steps() + make_timeout(0), "collective-timeout", ()),
    then_sigkill=(make_caught_traceback(MISSING_FILE) + make_summary(-9, 1), "killed", (1,)),
    then_time_limit=(make_caught_traceback(OOM) + make_steps() + TIME_LIMIT, "terminated", ()),
    then_exit=(make_steps() + make_caught_traceback(MISSING_FILE) + make_summary(1, 1), "missing-file", (1,)),
    exception_without_traceback=(
        "CommandNotFoundError: run conda init\n" + make_filler(9) + TIME_LIMIT,
        "terminated",
        (),
    ),
    pattern_match_only=("size mismatch for fc: copying a param with shape [2]\n" + SIGHUP, "terminated", ()),
)
def test_caught_error_is_root_cause_only_if_it_ended_the_job(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


@parametrize_logs(
    banner=(
        BANNER
        + make_traceback(OOM, 0)
        + make_summary(1, 0)
        + BANNER
        + make_traceback(NAME_ERROR, 1)
        + make_summary(1, 1),
        "script-error",
        (1,),
    ),
    no_banner=(
        make_traceback(OOM, 0) + make_summary(1, 0) + make_traceback(NAME_ERROR, 1) + make_summary(1, 1),
        "script-error",
        (1,),
    ),
    signal_only=(make_traceback(OOM, 0) + make_summary(1, 0) + make_summary(-9, 1), "killed", (1,)),
    ends_in_symptom=(
        make_traceback(OOM, 0) + make_summary(1, 0) + make_steps() + make_timeout(0),
        "collective-timeout",
        (),
    ),
    no_launcher=(make_traceback(OOM) + make_steps() + make_traceback(NAME_ERROR), "script-error", ()),
    no_launcher_nor_progress=(make_traceback(OOM) + make_filler(30) + make_traceback(NAME_ERROR), "script-error", ()),
    same_rank_twice=(make_traceback(OOM, 0) + make_traceback(NAME_ERROR, 0), "script-error", (0,)),
    another_command=(make_traceback(OOM) + BANNER + make_summary(-9, 1), "killed", (1,)),
    no_traceback=(
        make_traceback(OOM, 0) + make_summary(1, 0) + USAGE_ERROR + make_summary(2, 1),
        "bad-arguments",
        (1,),
    ),
    after_usage_error=(USAGE_ERROR + make_traceback("KeyboardInterrupt"), "terminated", ()),
    after_port_in_use=(
        make_traceback("RuntimeError: Address already in use").replace("nn/modules/module", "distributed/run")
        + make_timeout(0)
        + make_summary(-6, 0),
        "collective-timeout",
        (),
    ),
    buffered_banner=(
        make_traceback(NAME_ERROR) + make_exit_line(1, 1) + BANNER.partition("] ")[2] + "Killing subprocess 9\n" * 8,
        "script-error",
        (1,),
    ),
    another_node=(
        make_traceback(OOM, 9) + make_summary(1, 9, "gpu2") + make_timeout(0) + make_summary(-6, 0),
        "cuda-oom",
        (9,),
    ),
    restart_with_stale_store=(
        make_traceback(NAME_ERROR, 2)
        + make_exit_line(1, 2)
        + make_traceback("RuntimeError: Gloo connectFullMesh failed")
        + make_summary(1, 0),
        "script-error",
        (2,),
    ),
)
def test_only_last_run_is_diagnosed(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


@parametrize_logs(
    tee=(add_prefix("[default1]:", make_traceback(OOM)), "cuda-oom", (1,)),
    tee_on_second_node=(add_prefix("[default1]:", make_traceback(OOM)) + make_summary(1, 9, "gpu2"), "cuda-oom", (9,)),
    mpirun=(add_prefix("[1,5]<stderr>:", make_traceback(OOM)), "cuda-oom", (5,)),
    srun=(add_prefix(" 3: ", make_traceback(OOM)), "cuda-oom", (3,)),
    srun_of_torchrun=(add_prefix("1: ", make_traceback(OOM) + make_summary(1, 10, "gpu2")), "cuda-oom", (10,)),
    kubectl=(add_prefix("[pod/job-0/main] 2025-01-02T03:04:05.6Z ", make_traceback(OOM, 4)), "cuda-oom", (4,)),
    pdsh=(add_prefix("gpu2: ", make_traceback(OOM, 12)), "cuda-oom", (12,)),
    spawn=(SPAWN, "cuda-oom", (2,)),
    ray=(RAY, "script-error", ()),
    notebook=(NOTEBOOK, "script-error", ()),
    record=(make_summary(1, 3, traceback_field=make_traceback(OOM)), "cuda-oom", (3,)),
    faulthandler=(FAULT_DUMP + make_summary(-11, 1), "native-crash", (1,)),
    legacy=(
        make_traceback(OOM)
        + "subprocess.CalledProcessError: Command '['--local_rank=7']' returned non-zero exit status 1.",
        "cuda-oom",
        (),
    ),
    interleaved=(interleave_lines(make_traceback(PEER_LOST, 0), make_traceback(NAME_ERROR, 1)), "script-error", (1,)),
    repeated_exception_type=(make_traceback("RuntimeErrorRuntimeError: : CUDA error: out of memory"), "cuda-oom", ()),
    appended_to_source_line=(make_traceback(NAME_ERROR).replace("kwargs)\n", "kwargs)"), "script-error", ()),
    appended_to_progress_bar=(" 4%|▍  | 4/100 [00:01<00:24, 4it/s]" + make_traceback(OOM, 1), "cuda-oom", (1,)),
)
def test_rank_and_user_frame_are_found_for_every_launcher(text, cause_id, ranks):
    location = assert_diagnosis(text, cause_id, ranks).location
    assert (location.file, location.line) == ("/job/train.py", 41)


@parametrize_logs(
    missing_rank=(TIMEOUTS, "collective-timeout", (2,)),
    missing_last_rank=("world_size=4\n" + "".join(map(make_timeout, range(3))), "collective-timeout", (3,)),
    too_few_reports=(make_timeout(1) + make_timeout(7), "collective-timeout", ()),
    all_waited=("".join(map(make_timeout, range(4))), "collective-timeout", ()),
    never_started=(make_timeout(0) + make_dump_signal(1, 11) + make_dump_signal(2, 12), "rank-stalled", (1,)),
    other_operation=(make_timeout(0, "BROADCAST") + make_timeout(1) + make_timeout(2), "collective-mismatch", (0,)),
    other_size=(make_timeout(0) + make_timeout(1, element_count=1), "collective-mismatch", ()),
    pipeline=(make_timeout(0, "SEND") + make_timeout(1, "RECV"), "collective-timeout", ()),
    one_of_1024_ranks=(
        "".join(make_timeout(rank) + make_filler(40) for rank in range(1024) if rank != 700),
        "collective-timeout",
        (700,),
    ),
)
def test_watchdog_messages_identify_root_cause_rank(text, cause_id, ranks):
    assert assert_diagnosis(text, cause_id, ranks).certainty == "likely"


HEALTHY_LOGS = {
    "still training": (make_steps(), "unknown"),
    "recovered": (make_caught_traceback(OOM) + make_steps() + "Training completed.\n", "succeeded"),
    "retried": (make_traceback(OOM) + "retrying with a smaller batch\n", "unknown"),
    "skipped": ("[skip] old.ckpt: CUDA error: invalid device ordinal\n" + make_filler(5), "unknown"),
    "finalizer": (make_steps() + "Exception ignored in: <function f>\n" + make_caught_traceback(NAME_ERROR), "unknown"),
    "second run": (BANNER + make_traceback(OOM, 0) + make_summary(1, 0) + BANNER + make_steps(), "unknown"),
    "error during shutdown": ("Training completed.\n[W102 TCPStore.cpp:125] [c10d] recvValue failed\n", "succeeded"),
    "compiler message": (make_steps() + 'File "/job/kernel.py", line 12:\ndef kernel():\n', "unknown"),
}


@pytest.mark.parametrize(("text", "outcome"), HEALTHY_LOGS.values(), ids=HEALTHY_LOGS)
def test_healthy_log_has_no_diagnosis(text, outcome):
    assert diagnose_texts(text)[:2] == (outcome, None)


def test_recovered_error_is_reported_in_footer():
    assert diagnose_texts(make_caught_traceback(OOM) + make_steps()).footer.arguments == {
        "file": "0.log",
        "line": 8,
        "text": OOM,
    }


def test_completion_message_from_job_script_does_not_hide_failure():
    assert_diagnosis(make_traceback(NAME_ERROR, 1) + make_summary(1, 1) + "Done\n", "script-error", (1,))


def test_log_ending_before_first_collective_has_possible_diagnosis():
    outcome, diagnosis, _ = diagnose_texts("All distributed processes registered. Starting with 2 processes\n-----\n")
    assert (outcome, diagnosis.id, diagnosis.certainty) == ("unknown", "nccl-p2p", "possible")


def test_logs_of_several_nodes_are_merged():
    diagnosis = diagnose_texts(
        make_timeout(0) + make_summary(-6, 0), make_traceback(OOM, 9) + make_summary(1, 9, "gpu2")
    ).diagnosis
    assert (diagnosis.id, diagnosis.ranks, diagnosis.evidence[0].file, diagnosis.evidence[0].line) == (
        "cuda-oom",
        (9,),
        "1.log",
        8,
    )


@pytest.mark.parametrize(
    ("text", "certainty"),
    [
        (make_traceback(OOM, 1), "certain"),
        (make_caught_traceback(OOM), "likely"),
        ("could not load old.ckpt: CUDA error: invalid device ordinal\n", "likely"),
        ("Error executing job with overrides: []\n" + make_caught_traceback(OOM), "certain"),
        (make_traceback(OOM, 1) + make_traceback(MISSING_FILE, 2), "likely"),
        (OOM + "\n" + make_steps() + make_timeout(0), "possible"),
    ],
)
def test_certainty_depends_on_evidence(text, certainty):
    assert diagnose_texts(text).diagnosis.certainty == certainty


def test_wrapper_only_log_suggests_capturing_stderr():
    cause = describe_diagnosis(diagnose_texts(make_summary(1, 0)).diagnosis, "en")
    assert "not that process's own error" in cause.details[0]
    assert "2>&1" in cause.fixes[0]


def test_first_error_is_not_evicted_by_megabytes_of_secondary_errors():
    secondary_error = "[rank0]:[W102 TCPStore.cpp:125] [c10d] recvValue failed: " + "x" * 900 + "\n"
    diagnosis = assert_diagnosis(
        make_steps(20_000) + make_traceback(NAME_ERROR, 5) + secondary_error * 6000, "script-error", (5,)
    )
    assert diagnosis.evidence[0].line == 20_008


FRAGMENTS = [
    BANNER,
    TIME_LIMIT,
    SIGHUP,
    SPAWN,
    RAY,
    NOTEBOOK,
    FAULT_DUMP,
    make_steps(),
    make_caught_traceback(OOM),
    make_traceback(NAME_ERROR, 1),
]
FRAGMENTS += [
    make_summary(-9, 1),
    make_summary(1, 9, "gpu2"),
    make_timeout(0),
    make_timeout(1, "BROADCAST"),
    make_dump_signal(2, 11),
]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.integers(0, 300), st.integers(0, 900)), max_size=6))
def test_diagnosis_of_random_fragments_renders_and_cites_existing_line(slices):
    text = "".join(fragment[start : start + length] for fragment, start, length in slices)
    diagnosis = diagnose_texts(text).diagnosis
    if diagnosis:
        assert all(describe_diagnosis(diagnosis, language).summary for language in ("en", "zh"))
        assert 1 <= diagnosis.evidence[0].line <= text.count("\n") + 1
