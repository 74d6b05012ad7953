"""Short log excerpts of errors that involve several ranks."""

import pytest
from explain.helpers import assert_diagnosis, diagnose_texts, parametrize_logs
from explain.log_samples import OOM, add_prefix, make_caught_traceback, make_steps, make_timeout, make_traceback

UNKNOWN_ELEMENT_COUNT = 2**64 - 1
UNUSED_PARAMETERS = (
    "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.\n"
)
NO_GRAD = "Parameter indices which did not receive grad for rank 2: 7 8\n"
ADAPTER_FAILURE = (
    "gpu1:7:9 [0] NCCL WARN NET/IB : Got async event : local catastrophic error\n"
    "gpu1:7:9 [0] NCCL WARN Call to ibv_get_async_event failed\n"
)
SPAWN_PARENT_TRACEBACK = """\
Traceback (most recent call last):
  File "/job/start.py", line 12, in <module>
    mp.spawn(work, nprocs=2)
  File "/env/lib/python3.11/site-packages/torch/multiprocessing/spawn.py", line 184, in join
    raise ProcessExitedException(
torch.multiprocessing.spawn."""


def make_deepspeed_handler_traceback(file):
    return (
        make_traceback("NameError: name 'command' is not defined")
        .replace("torch/nn/modules/module.py", f"deepspeed/launcher/{file}")
        .replace("_call_impl", "sigkill_handler")
    )


@parametrize_logs(
    coalesced_sizes_differ=(
        make_timeout(0, "COALESCED") + make_timeout(1, "COALESCED", 96) + make_timeout(2, "COALESCED"),
        "collective-mismatch",
        (1,),
    ),
    coalesced_sends=(make_timeout(0, "COALESCED", UNKNOWN_ELEMENT_COUNT) + make_timeout(1), "collective-timeout", ()),
    two_line_stall_warning=(
        "allreduce.loss [missing ranks: 1]\nSome tensors are waiting for remainder of ranks\n",
        "rank-stalled",
        (1,),
    ),
    old_nccl_cannot_connect=(
        "a:7:8 [0] WARN Call to connect failed : Connection timed out\na:7:9 [0] WARN Connection closed by remote peer",
        "network-interface",
        (),
    ),
    rank_in_ddp_error=(make_traceback(UNUSED_PARAMETERS + NO_GRAD), "ddp-unused-parameters", (2,)),
    only_last_line_of_ddp_error=(NO_GRAD, "ddp-unused-parameters", (2,)),
    prefix_overrides_ddp_rank=(make_traceback(UNUSED_PARAMETERS + NO_GRAD, 6), "ddp-unused-parameters", (6,)),
    determined=(
        add_prefix("[2025-01-02T03:04:05.000000Z] 0a1b2c3d [rank=3] || ", make_traceback(OOM)),
        "cuda-oom",
        (3,),
    ),
    error_in_launcher_signal_handler=(make_deepspeed_handler_traceback("runner.py"), "terminated", ()),
    handler_also_called_without_signal=(make_deepspeed_handler_traceback("launch.py"), "script-error", ()),
)
def test_cause_id_and_ranks(text, cause_id, ranks):
    assert_diagnosis(text, cause_id, ranks)


def test_only_torch_prefix_marks_exception_as_uncaught():
    assert (
        diagnose_texts(
            add_prefix("[rank=3] ", make_steps() + make_caught_traceback(OOM) + make_steps(first_step=10))
        ).diagnosis
        is None
    )


def test_adapter_failure_during_run_is_not_configuration_error():
    assert (
        assert_diagnosis(add_prefix("[1,4]<stdout>:", ADAPTER_FAILURE), "network-interface", (4,)).case
        == "adapter-failed"
    )


@pytest.mark.parametrize(
    ("exit_description", "cause_id"),
    [("signal SIGKILL", "killed"), ("signal SIGSEGV", "native-crash"), ("exit code 3", "unknown")],
)
def test_spawned_child_exit_does_not_use_parent_location(exit_description, cause_id):
    assert (
        assert_diagnosis(
            f"{SPAWN_PARENT_TRACEBACK}ProcessExitedException: process 1 terminated with {exit_description}\n",
            cause_id,
            (1,),
        ).location
        is None
    )


def test_spawned_child_exception_keeps_its_location():
    header = "ProcessRaisedException:\n\n-- Process 1 terminated with the following error:\n"
    text = SPAWN_PARENT_TRACEBACK + header + make_traceback(OOM)
    assert assert_diagnosis(text, "cuda-oom", (1,)).location.line == 41
