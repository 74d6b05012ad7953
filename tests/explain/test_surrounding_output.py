"""The output around a failure must not hide it, and can identify its rank."""

import pytest
from explain.helpers import assert_diagnosis, diagnose_texts, parametrize_logs
from explain.log_samples import (
    OOM,
    PEER_LOST,
    TIME_LIMIT,
    make_caught_traceback,
    make_exit_line,
    make_filler,
    make_steps,
    make_summary,
    make_timeout,
    make_traceback,
)

WANDB_SUMMARY = "wandb: Run summary:\n" + "".join(f"wandb:   loss 0.{rank}\n" for rank in range(1, 5))
SETTINGS = "warmup_steps=100,\nsave_steps=500,\nlogging_steps=10,\n"
OLD_DRIVER = "cuda.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n"
SIGTERM_ENTRY = "  host      : gpu1\n  rank      : 2 (local_rank: 2)\n  exitcode  : -15 (pid: 11)\n"


@parametrize_logs(
    final_metrics=(make_steps() + make_traceback(OOM) + WANDB_SUMMARY, "cuda-oom", ()),
    settings_of_late_rank=(make_traceback(OOM, 1) + make_filler(30) + SETTINGS, "cuda-oom", (1,)),
    buffered_steps=(
        make_steps() + make_traceback(OOM, 1) + make_summary(1, 1) + make_steps(first_step=10),
        "cuda-oom",
        (1,),
    ),
    grace_period=(
        make_steps() + TIME_LIMIT + make_steps(first_step=10) + "srun: error: gpu1: task 0: Killed\n",
        "terminated",
        (),
    ),
    done_from_job_script=(
        OLD_DRIVER + make_traceback("RuntimeError: No CUDA GPUs are available") + "Done\n",
        "cuda-version-mismatch",
        (),
    ),
)
def test_output_after_failure_does_not_hide_it(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


@pytest.mark.parametrize(
    "after", [make_steps(), make_filler(30) + make_steps(first_step=10)], ids=["from the start", "resumed"]
)
def test_restart_after_failure_has_no_diagnosis(after):
    assert diagnose_texts(make_steps() + make_traceback(OOM, 1) + make_summary(1, 1) + after).diagnosis is None


def test_long_output_after_failure_lowers_certainty():
    assert assert_diagnosis(make_traceback(OOM) + make_filler(200), "cuda-oom", ()).certainty == "likely"


def test_exception_without_message_excludes_next_line():
    assert (
        assert_diagnosis(make_traceback("AssertionError") + make_filler(1), "script-error", ()).evidence[0].text
        == "AssertionError"
    )


def test_truncated_traceback_uses_last_line_as_evidence():
    truncated = make_traceback("").rstrip() + "\n\n\n"
    assert assert_diagnosis(truncated, "unknown", ()).evidence[0].text == "return forward_call(*args, **kwargs)"


def test_curly_quotes_match_and_are_preserved_in_evidence():
    diagnosis = assert_diagnosis(
        make_traceback("KeyError: ‘RANK’").replace('"/', "“/").replace('",', "”,"), "rendezvous-env-missing", ()
    )
    assert (diagnosis.evidence[0].text, diagnosis.location.line) == ("KeyError: ‘RANK’", 41)


@parametrize_logs(
    only_rank_without_timeout=("dist_world_size=2\n" + make_traceback(OOM) + make_timeout(1), "cuda-oom", (0,)),
    unknown_world_size=(make_traceback(OOM) + make_timeout(1), "cuda-oom", ()),
    same_line_as_launcher_exit=(make_traceback(OOM, 1).rstrip() + "\r" + make_exit_line(1, 0), "cuda-oom", (1,)),
    dataloader_timeout=(make_traceback("RuntimeError: DataLoader timed out after 5 seconds", 3), "rank-stalled", (3,)),
)
def test_error_is_attributed_to_rank(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


def test_rank_missing_from_torchrun_summary_exited_early_without_location():
    summary = make_summary(1, 0).replace("  <NO_OTHER_FAILURES>\n", SIGTERM_ENTRY)
    diagnosis = assert_diagnosis(
        make_traceback(PEER_LOST, 0) + make_traceback(PEER_LOST, 2) + summary, "rank-left-early", (1,)
    )
    assert diagnosis.location is None


@parametrize_logs(
    background_thread_error=(
        "Exception in thread Thread-2:\n"
        + make_caught_traceback("RuntimeError: received 0 items of ancdata")
        + make_traceback("RuntimeError: Pin memory thread exited unexpectedly"),
        "fd-limit",
        (),
    ),
    suppressed_exception=("AttributeError: no GetPrototype\n" + make_filler(10) + make_summary(-9, 1), "killed", (1,)),
    timeout_in_rendezvous=(
        make_traceback("RuntimeError: Socket Timeout").replace("_call_impl", "_rendezvous"),
        "rendezvous-unreachable",
        (),
    ),
    timeout_outside_rendezvous=(make_traceback("RuntimeError: Socket Timeout"), "collective-timeout", ()),
    stall_warning_with_rank=("allreduce.loss [missing ranks: 1]\n", "rank-stalled", (1,)),
    many_runs_stderr_only=(
        "".join(map(make_traceback, (OOM, "KeyError: 1", "TypeError: no", "ImportError: no peft", "NameError: no x"))),
        "script-error",
        (),
    ),
)
def test_context_determines_cause_id(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


def test_finalizer_traceback_is_not_a_failure():
    assert (
        diagnose_texts(
            make_steps() + make_traceback("OSError: [Errno 16] busy: '.nfs01'", outermost_function="_run_finalizers")
        ).diagnosis
        is None
    )


@pytest.mark.parametrize(("message", "certainty"), [("too few labels", "certain"), ("bad path: /data", "likely")])
def test_environment_keyword_in_unclassified_error_lowers_certainty(message, certainty):
    assert assert_diagnosis(make_traceback(f"ValueError: {message}"), "script-error", ()).certainty == certainty
