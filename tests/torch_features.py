"""Skips tests that need a feature that the installed torch lacks."""

import pytest


def require_gloo_recorder():
    import torch

    if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"):
        pytest.skip(f"torch {torch.__version__} has no Flight Recorder for gloo")


def require_current_torchrun():
    from torch.distributed.run import get_args_parser

    if "--shutdown-timeout" not in get_args_parser().format_help():
        pytest.skip("this torchrun is older than the version that rankrun is compatible with")
