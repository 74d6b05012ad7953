"""`rankrun watch` diagnoses jobs that other launchers start."""

import os
from importlib.util import find_spec

import pytest
from hang_jobs import get_location_source, get_sources_by_ranks
from hosts import require_programs
from launching import GLOO

FAULTS = """
    def inject_fault(rank):
        dist.barrier()
        if os.environ["FAULT"] == "crash" and rank == 1:
            open("images/5.jpg")
        dist.broadcast(torch.ones(1), 0) if os.environ["FAULT"] == "deadlock" and rank == 1 else dist.barrier()
    """
IMPORTS = "import os, torch\nimport torch.distributed as dist\n"
GLOO_SCRIPT = GLOO, FAULTS, "inject_fault(rank)\ndist.destroy_process_group()\n"
SPAWN_SCRIPT = """
    def main(rank, method):
        dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2)
        inject_fault(rank)
        dist.destroy_process_group()
    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, (f"file://{os.getcwd()}/store{os.getpid()}",), 2)
    """
LIGHTNING_SCRIPT = """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            inject_fault(self.global_rank)
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
    """
MPI_SCRIPT = """
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store{os.getppid()}", rank=rank, world_size=2)
    inject_fault(rank)
    """
MPIRUN = [
    "mpirun",
    "--oversubscribe",
    "--mca",
    "oob_tcp_if_include",
    "lo",
    *["--allow-run-as-root"] * (os.getuid() == 0),
]
LAUNCHERS = {
    "shell": (["sh", "dist_train.sh"], GLOO_SCRIPT),
    "spawn": (["python", "train.py"], (IMPORTS, FAULTS, SPAWN_SCRIPT)),
    "lightning": (["python", "train.py"], (IMPORTS, FAULTS, LIGHTNING_SCRIPT)),
    "accelerate": (
        "accelerate launch --multi_gpu --num_processes=2 --main_process_port=0 train.py".split(),
        GLOO_SCRIPT,
    ),
    "mpirun": ([*MPIRUN, "-np", "2", "python", "train.py"], (IMPORTS, FAULTS, MPI_SCRIPT)),
}


def run_under_watch(jobs, launcher, fault):
    command, script = LAUNCHERS[launcher]
    if launcher == "mpirun":
        require_programs("mpirun")
    if launcher == "accelerate" and not find_spec("accelerate"):
        pytest.skip("needs accelerate")
    jobs.write_script(*script)
    jobs.write_script(
        'PYTHONPATH="$(dirname $0)":$PYTHONPATH torchrun --standalone --nproc-per-node 2 train.py', name="dist_train.sh"
    )
    return jobs.run("watch", "--", *command, env={"FAULT": fault})


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_crash_is_diagnosed(jobs, launcher):
    job = run_under_watch(jobs, launcher, "crash")
    assert job.exit_code not in (0, 124)
    assert (job.cause["id"], job.cause["ranks"], get_location_source(job.cause)) == (
        "missing-file",
        [1],
        'open("images/5.jpg")',
    )
    assert job.stderr.rstrip().endswith("rankrun explain")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_deadlock_is_diagnosed(jobs, launcher):
    job = run_under_watch(jobs, launcher, "deadlock")
    assert (job.exit_code, job.cause["id"], len(get_sources_by_ranks(job.cause))) == (124, "collective-mismatch", 2)


def test_healthy_job_prints_no_diagnostics(jobs):
    job = run_under_watch(jobs, "spawn", "none")
    assert (job.exit_code, job.stderr, job.report["outcome"]) == (0, "", "succeeded")
    assert [rank["status"] for rank in job.report["attempts"][0]["ranks"]] == [0, 0]


def test_launcher_restarts_are_recorded_as_attempts(jobs):
    script = jobs.write_script(
        "import os\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1', 'injected failure'\n"
    )
    job = jobs.run("watch", "--", "torchrun", "--standalone", "--max-restarts=1", script)
    assert job.exit_code == 0
    assert [attempt["outcome"] for attempt in job.report["attempts"]] == ["failed", "succeeded"]


def test_script_under_mpirun_is_diagnosed_without_torch(jobs):
    require_programs("mpirun")
    script = jobs.write_script(
        """
        import ctypes, os, time
        if os.environ["OMPI_COMM_WORLD_RANK"] == "2":
            ctypes.string_at(0)
        time.sleep(600)
        """
    )
    job = jobs.run("watch", "--", *MPIRUN, "-np", 3, "python", script)
    assert (job.cause["id"], job.cause["ranks"], get_location_source(job.cause)) == (
        "native-crash",
        [2],
        "ctypes.string_at(0)",
    )
