"""Job output to a file or a pipe."""

import random
import subprocess

import psutil
from launching import BIN


def test_stdin_reaches_worker_and_stdout_is_unchanged(jobs):
    data = random.Random(0).randbytes(1 << 20) + b"\r\n\xff no line end"
    jobs.write_script("import sys\nsys.stdout.buffer.write(sys.stdin.buffer.read())")
    job = jobs.start("train.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert job.process.communicate(data)[0] == data


def test_lines_written_in_chunks_are_not_interleaved(jobs):
    jobs.write_script("import os\nfor step in range(3000):\n    print(*[os.environ['RANK']] * 5, step)")
    lines = jobs.run("--nproc-per-node=3", "train.py").stdout.splitlines()
    for rank in "012":
        assert [line for line in lines if line[0] == rank] == [f"{rank} " * 5 + str(step) for step in range(3000)]


def test_stdout_and_stderr_keep_their_order_in_one_file(jobs):
    jobs.write_script("import sys\nfor step in range(500):\n    print(step, file=[sys.stdout, sys.stderr][step % 2])")
    assert jobs.run("train.py", stderr=subprocess.STDOUT).stdout.split() == list(map(str, range(500)))


def test_slow_reader_receives_all_output_with_bounded_memory(jobs):
    jobs.write_script(
        """
        import os, select
        remaining_lines, line = 400_000, b"x" * 99 + b"\\n"
        while remaining_lines:
            if not select.select([], [1], [], 0.3)[1]:
                open("blocked", "w").close()
            os.write(1, line * 40)
            remaining_lines -= 40
        """
    )
    job = jobs.start("--nproc-per-node=2", "train.py", stdout=subprocess.PIPE)
    job.wait_until((jobs.directory / "blocked").exists)
    assert psutil.Process(job.process.pid).memory_info().rss < 60e6
    with job.process.stdout as pipe:
        assert sum(map(len, iter(lambda: pipe.read(1 << 20), b""))) == 80_000_000
    assert job.wait().exit_code == 0


def test_broken_pipe_terminates_job(jobs):
    jobs.write_script("while True:\n    print('step')")
    job = jobs.run("-c", f"{BIN}/rankrun train.py | head -n 1", command=["sh"])
    assert job.stdout == "step\n"
    assert job.report["outcome"] == "failed"
