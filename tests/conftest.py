import os
from contextlib import closing

import pytest


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path_factory, monkeypatch):
    """Prevent tests from reading the developer's settings or writing to their run directories."""
    for name in [
        name for name in os.environ if name.startswith(("PET_", "RANKRUN_", "SLURM_", "OMPI_", "KUBERNETES_"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("LANGUAGE", "en")


@pytest.fixture
def jobs(tmp_path):
    """Start jobs, and fail the test if any of their processes survives termination."""
    from launching import Jobs

    with closing(Jobs(tmp_path)) as jobs:
        yield jobs


@pytest.fixture
def hosts(jobs):
    from hosts import Hosts

    with closing(Hosts(jobs)) as hosts:
        yield hosts


@pytest.fixture
def terminal(jobs):
    from terminals import Terminal

    with closing(Terminal(jobs)) as terminal:
        yield terminal


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
