"""Steps after a crash are either the same job's stdout (`cat job.err job.out`) or a later run."""

import pytest
from explain.helpers import assert_diagnosis, diagnose_texts, parametrize_logs
from explain.log_samples import (
    BANNER,
    OOM,
    OOM_KILL,
    TIME_LIMIT,
    make_exit_line,
    make_filler,
    make_steps,
    make_summary,
    make_timeout,
    make_traceback,
)

STDOUT = make_filler(30) + make_steps(2000)
PROGRESS_BARS = "".join(f" 1%|#   | {done}/900 [00:01<10:00, 2it/s]\n" for done in range(5))
DEEPSPEED_BANNER = "[INFO] [runner.py:568:main] cmd = python -u train.py\n"
DEEPSPEED_EXIT = "[ERROR] [launch.py:321:sigkill_handler] ['train.py'] exits with return code = 1\n"


@parametrize_logs(
    steps_immediately_after=(make_traceback(OOM, 1) + make_steps(), "cuda-oom", (1,)),
    torchrun=(BANNER + PROGRESS_BARS + make_traceback(OOM, 1) + make_summary(1, 1) + STDOUT, "cuda-oom", (1,)),
    banner_from_rank=(
        make_traceback(OOM) + make_summary(1, 1) + "| distributed init (rank 0)\n" + STDOUT,
        "cuda-oom",
        (1,),
    ),
    no_launcher=(make_traceback(OOM) + STDOUT, "cuda-oom", ()),
    deepspeed=(make_traceback(OOM, 1) + DEEPSPEED_BANNER + STDOUT + DEEPSPEED_EXIT, "cuda-oom", (1,)),
    timeout=(make_timeout(0) + make_summary(-6, 0) + STDOUT, "collective-timeout", ()),
    nccl_warning=(make_traceback(OOM, 1) + STDOUT + "NCCL WARN Connection closed by remote peer\n", "cuda-oom", (1,)),
    time_limit=(TIME_LIMIT + STDOUT, "terminated", ()),
    oom_kill=(OOM_KILL + STDOUT, "host-oom", ()),
)
def test_stdout_after_stderr_keeps_diagnosis_with_lower_certainty(text, cause_id, ranks):
    diagnosis = assert_diagnosis(text, cause_id, ranks)
    assert diagnosis.certainty == "likely"
    assert "log_stdout_follows" in [detail.key for detail in diagnosis.details]


LATER_RUNS = {
    "banner": make_traceback(OOM, 1) + make_summary(1, 1) + BANNER + STDOUT,
    "same series": make_steps() + make_traceback(OOM, 1) + make_summary(1, 1) + STDOUT,
    "completed": make_traceback(OOM, 1) + make_summary(1, 1) + STDOUT + "Training complete\n",
    "torchrun restarted": make_traceback(OOM, 1) + make_exit_line(1, 1) + STDOUT,
    "second deepspeed run": DEEPSPEED_BANNER + make_traceback(OOM, 1) + DEEPSPEED_EXIT + DEEPSPEED_BANNER + STDOUT,
    "error in auxiliary process": make_traceback("OSError: no display").replace("_call_impl", "connect") + STDOUT,
}


@pytest.mark.parametrize("text", LATER_RUNS.values(), ids=LATER_RUNS)
def test_progress_of_later_run_clears_earlier_error(text):
    assert diagnose_texts(text).diagnosis is None
