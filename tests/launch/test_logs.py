"""Log files and the torchrun flags that control them."""

import json
import socket

from launching import BIN

PRINTING_SCRIPT = """
import os, sys
rank = os.environ["RANK"]
sys.stdout.write(f"loss {rank}\\nstep {rank}\\n")
sys.stderr.write(f"warning {rank}\\n")
"""
RECORD_DECORATOR_SCRIPT = """
import os, time
from torch.distributed.elastic.multiprocessing.errors import record

@record
def main():
    if os.environ["RANK"] == "1":
        raise ValueError("injected failure")
    time.sleep(600)

main()
"""


def read_log_lines(log_directory):
    (run_directory,) = log_directory.iterdir()
    files = [file for file in run_directory.glob("attempt_*/**/*") if file.is_file()]
    return {str(file.relative_to(run_directory)): sorted(file.read_text().splitlines()) for file in files}


def test_tee_redirects_and_filters_match_torchrun(jobs):
    # torchrun stops tailing its log files when the workers exit, so they wait until it has printed everything.
    jobs.write_script(PRINTING_SCRIPT, "import time\nwhile not os.path.exists(sys.argv[1]):\n    time.sleep(0.02)")
    flags = "--tee 0:3,1:1,2:3 --redirects 1:2 --local-ranks-filter 0,1 --duplicate-stdout-filters loss,a,,b --role w"
    outputs = {}
    for name in ("torchrun", "rankrun"):
        argv = ["--nproc-per-node=3", "--rdzv-id=j", f"--log-dir={name}", *flags.split(), "train.py", f"{name}.done"]
        job = jobs.start(*argv, command=[BIN / name], env={"PYTHONUNBUFFERED": "1"})
        job.wait_until(lambda job=job: job.stdout.count("step") == 2 and "[w0]:warning 0\n" in job.stderr)
        (jobs.directory / f"{name}.done").touch()
        assert job.wait().exit_code == 0
        outputs[name] = read_log_lines(jobs.directory / name), sorted(job.stdout.splitlines())
    assert outputs["rankrun"] == outputs["torchrun"]


def test_each_attempt_has_a_log_directory_and_prefix_follows_template(jobs):
    jobs.write_script(PRINTING_SCRIPT, "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')")
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}| "}
    job = jobs.run("--log-dir=logs", "--tee=1", "--max-restarts=1", "train.py", env=template)
    assert job.stdout == "default/0| loss 0\ndefault/0| step 0\n" * 2
    assert read_log_lines(jobs.directory / "logs") == {
        f"attempt_{index}/0/stdout.log": ["loss 0", "step 0"] for index in (0, 1)
    }


def test_dev_null_disables_log_files(jobs):
    jobs.write_script("import os\nprint(repr(os.environ['TORCHELASTIC_ERROR_FILE']))")
    assert jobs.run("--log-dir=/dev/null", "--redirects=3", "train.py").stdout == "''\n"


def test_recorded_error_is_written_propagated_and_logged_as_event(jobs):
    jobs.write_script(RECORD_DECORATOR_SCRIPT)
    flags = ["--nproc-per-node=2", "--log-dir=logs", "--event-log-handler=console"]
    job = jobs.run(*flags, "train.py", env={"TORCHELASTIC_ERROR_FILE": "agent_error.json"})
    assert list(read_log_lines(jobs.directory / "logs")) == ["attempt_0/1/error.json"]
    propagated = json.loads((jobs.directory / "agent_error.json").read_text())["message"]
    assert (propagated["message"], propagated["errorCode"]) == ("ValueError: injected failure", 1)
    events = [json.loads(line) for line in job.stderr.splitlines() if line.startswith('{"name": "torchelastic')]
    states = [(event["source"], event["metadata"]["global_rank"], event["metadata"]["state"]) for event in events]
    assert states == [("WORKER", 0, "TERMINATED"), ("WORKER", 1, "FAILED"), ("AGENT", None, "FAILED")]


def test_run_path_runs_script_as_main_and_records_its_error(jobs):
    jobs.write_script(
        """
        import multiprocessing, sys
        print(__name__, sys.argv, multiprocessing.get_start_method())
        raise ValueError("injected failure")
        """
    )
    job = jobs.run("--run-path", "--start-method=forkserver", "--log-dir=logs", "train.py", "${local_rank}")
    assert job.stdout == "__main__ ['train.py', '0'] forkserver\n"
    assert (job.exit_code, job.cause["location"]["line"]) == (1, 3)
    assert list(read_log_lines(jobs.directory / "logs")) == ["attempt_0/0/error.json"]


def test_logs_specs_plugin_defines_layout(jobs):
    jobs.write_script("Name: custom\nVersion: 1\n", name="site/custom-1.dist-info/METADATA")
    jobs.write_script("[torchrun.logs_specs]\ncustom = custom:Logs\n", name="site/custom-1.dist-info/entry_points.txt")
    jobs.write_script(
        """
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

        class Logs(DefaultLogsSpecs):
            def reify(self, envs):
                destinations = super().reify(envs)
                paths = {rank: f"{self.root_log_dir}/custom{rank}.txt" for rank in envs}
                destinations.stdouts = destinations.tee_stdouts = paths
                return destinations
        """,
        name="site/custom.py",
    )
    site = {"PYTHONPATH": str(jobs.directory / "site")}
    job = jobs.run("--logs-specs=custom", "--log-dir=logs", "--tee=1", jobs.write_script(PRINTING_SCRIPT), env=site)
    assert job.stdout == "[default0]:loss 0\n[default0]:step 0\n"
    assert (jobs.directory / "logs/custom0.txt").read_text() == "loss 0\nstep 0\n"
    unknown = jobs.run("--logs-specs=other", "train.py")
    assert (unknown.exit_code, "torchrun.logs_specs" in unknown.stderr) == (2, True)


def test_file_timer_kills_worker_on_expiry(jobs):
    jobs.write_script(
        """
        import os, time
        from torch.distributed.elastic import timer
        client = timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"])
        with timer.expires(after=0.1, client=client):
            time.sleep(600)
        """
    )
    job = jobs.run("train.py", env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1", "TMPDIR": str(jobs.directory)})
    assert job.exit_code == 137
    assert not list(jobs.directory.glob("watchdog_timer_*"))


def test_log_line_prefix_template_flag(jobs):
    job = jobs.run("--tee=1", "--log-line-prefix-template=${hostname}:${rank}: ", jobs.write_script("print('hello')"))
    assert job.stdout == f"{socket.gethostname()}:0: hello\n"
