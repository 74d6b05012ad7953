import json
import subprocess

from launching import GLOO


def test_script_runs_as_single_rank_without_launcher(jobs):
    jobs.write_script(
        GLOO, "x = torch.ones(1); dist.all_reduce(x); print(rank, world, os.environ['LOCAL_RANK'], x.item())"
    )
    # The environment of a shell that a launcher started, on a cluster with multi-node defaults.
    inherited = {"RANK": "3", "TORCHELASTIC_USE_AGENT_STORE": "True", "PET_NNODES": "4"}
    job = jobs.run("-c", 'eval "$(rankrun env)" && python train.py', command=["sh"], env=inherited)
    assert (job.exit_code, job.stdout) == (0, "0 1 0 1.0\n")


def test_all_formats_contain_the_same_quoted_variables(jobs):
    role = "it's $(echo x)"
    shell, dotenv, as_json = (
        jobs.run("env", "--master_port=1234", *format_flags, env={"PET_ROLE": role}).stdout
        for format_flags in ([], ["--dotenv"], ["--json"])
    )
    variables = json.loads(as_json)
    assert (variables["MASTER_PORT"], variables["ROLE_NAME"]) == ("1234", role)
    assert [line.partition("=")[0] for line in dotenv.splitlines()] == list(variables)
    assert subprocess.check_output(["sh", "-c", f"{shell}printenv ROLE_NAME"], text=True) == f"{role}\n"


def test_invalid_port_is_rejected(jobs):
    job = jobs.run("env", "--master-port", "70000")
    assert (job.exit_code, job.stdout) == (2, "")
    assert "expected a port" in job.stderr
