from contextlib import closing

import pytest
from nccl_jobs import NcclJobs


@pytest.fixture(params=["simulated-2.11", "simulated-2.16", pytest.param("hardware", marks=pytest.mark.gpu)])
def nccl_jobs(request, tmp_path, monkeypatch):
    """Like `jobs`, in each environment that can run NCCL."""
    with closing(NcclJobs(tmp_path, request.param)) as jobs:
        if jobs.is_simulated:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield jobs
