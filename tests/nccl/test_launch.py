"""Parity with the torchrun of each environment, warm start, and --share-gpus."""

import json
import socket

import pytest

from rankrun.cli import flags

LIST_FLAGS = """
    import json, unittest.mock
    from torch.distributed.run import get_args_parser
    from torch.numa import binding
    from rankrun.services.agent_service import AgentService

    binding._get_logical_cpus_to_bind_to = unittest.mock.create_autospec(
        binding._get_logical_cpus_to_bind_to, return_value={1, 0}
    )
    assert AgentService().get_cpus_near_gpus("node", 2) == [[0, 1], [0, 1]]
    actions = get_args_parser()._actions
    print(json.dumps({name: action.nargs != 0 for action in actions for name in action.option_strings}))
    """
TRAIN = """
    import os
    import torch
    import torch.distributed as dist
    from torch import nn

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    if os.environ.get("USE_DDP"):
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4).to(device))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(4, 8, device=device)).sum().backward()
        optimizer.step()
    total = torch.tensor([1.0], device=device)
    dist.all_reduce(total)
    print(dist.get_backend(), total.item(), os.environ["NCCL_HOSTID"])
    dist.destroy_process_group()
    """
ONE_GPU = {"SIM_GPUS": "1", "CUDA_VISIBLE_DEVICES": "0"}
PER_RUN_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")


def parse_results(*jobs):
    return [line.split() for job in jobs for line in job.stdout.splitlines() if line.startswith("nccl ")]


def test_every_torchrun_flag_is_accepted_and_numa_binding_matches_torch(nccl_jobs):
    script = nccl_jobs.write_script(LIST_FLAGS)
    job = nccl_jobs.run(script, command=[nccl_jobs.bin_directory / "python"])
    assert job.exit_code == 0, job.stderr
    known_flags = (*flags.TORCHRUN_FLAGS, *flags.TORCHRUN_2_14_FLAGS, *flags.TORCHRUN_2_16_FLAGS)
    takes_value = {
        name: flag.metavar is not None
        for flag in (*known_flags, flags.PRINT_COMPLETION_FLAG, flags.Flag("help", "", short_name="-h"))
        for name in (*flag.spellings, flag.short_name)
    }
    assert json.loads(job.stdout).items() <= takes_value.items()


def test_worker_environment_matches_torchrun(nccl_jobs):
    variables = {"CUDA_VISIBLE_DEVICES": "3,2"}
    argv = ["--nproc-per-node=2", "--virtual-local-rank", "--local-addr=127.0.0.1", "--role=trainer"]
    if nccl_jobs.torch_version >= (2, 16):
        variables["HIP_VISIBLE_DEVICES"] = "5,4"
        argv.append("--exit-barrier-timeout=5")
    argv += ["--standalone", "--no-python", "sh", "-c", "env -0 > environment$RANK"]
    environments = []
    for launcher in ("torchrun", "rankrun"):
        job = nccl_jobs.run(*argv, command=[nccl_jobs.bin_directory / launcher], env=variables)
        assert job.exit_code == 0, job.stderr
        for rank in range(2):
            entries = (nccl_jobs.directory / f"environment{rank}").read_text().split("\0")[:-1]
            environment = dict(entry.split("=", 1) for entry in entries if not entry.lstrip("_").startswith("RANKRUN_"))
            assert all(environment.pop(name) for name in PER_RUN_VARIABLES)
            environment.pop("PYTHONPATH", None)  # rankrun prepends its bootstrap directory.
            environments.append(environment)
    for expected, actual in zip(environments[:2], environments[2:], strict=True):
        differences = sorted(expected.items() ^ actual.items())
        assert not differences, str(differences)
    assert ("--exit-barrier-timeout" in job.stderr) == (nccl_jobs.torch_version >= (2, 16))


def test_ranks_share_one_gpu_over_nccl_after_a_warm_start(nccl_jobs):
    script = nccl_jobs.write_script(TRAIN)
    job = nccl_jobs.run("--nproc-per-node=3", "--share-gpus", script, env={**ONE_GPU, "USE_DDP": "1"})
    assert job.exit_code == 0, job.stderr
    assert sorted(parse_results(job)) == [["nccl", "3.0", f"{socket.gethostname()}-rank{rank}"] for rank in range(3)]
    (attempt,) = job.report["attempts"]
    assert attempt["remedies"] == ["LOCAL_RANK %= 1", "NCCL_HOSTID=<host>-rank<N>"]
    assert attempt["start"]["mode"] == "warm", attempt["start"]
    assert {"torch", "torch._dynamo"} <= set(attempt["start"]["preloaded"]), attempt["start"]


def test_two_nodes_share_one_gpu_over_nccl(nccl_jobs):
    if nccl_jobs.is_simulated and nccl_jobs.torch_version < (2, 16):
        pytest.skip("the host ids do not depend on the torch version")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"127.0.0.1:{listener.getsockname()[1]}"
    argv = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
    script = nccl_jobs.write_script(TRAIN)
    jobs = [
        nccl_jobs.start(*argv, "--share-gpus", f"--nproc-per-node={count}", script, env=ONE_GPU) for count in (1, 2)
    ]
    assert [job.wait().exit_code for job in jobs] == [0, 0], [job.stderr for job in jobs]
    results = parse_results(*jobs)
    assert [total for _, total, _ in results] == ["3.0"] * 3
    assert len({host_id for _, _, host_id in results}) == 3
