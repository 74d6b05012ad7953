"""Times `rankrun explain`, as a whole process, on several kinds of log. Run: python benchmarks/explain.py"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

FINAL_FAILURE = """\
[rank3]: Traceback (most recent call last):
[rank3]:   File "/srv/job/train.py", line 88, in <module>
[rank3]:     loss.backward()
[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
E0102 03:04:05.000000 77 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 3
"""
CAUGHT_TRACEBACK = """\
Traceback (most recent call last):
  File "/srv/job/data.py", line 12, in load
    return decode(path)
ValueError: sample {0} is corrupt
"""


def make_training_line(step: int) -> str:
    line = f"2025-01-02 03:04:05 INFO step {step} | loss {1 / (step + 1):.6f} | lr 3.0e-04 | 48211 tokens/s\n"
    return line if step % 1000 else CAUGHT_TRACEBACK.format(step) + line


def make_progress_bar_update(step: int) -> str:
    return f"\r 42%|████████        | {step}/9999999 [01:02<03:04, 11.20it/s]"


def make_repeated_error(step: int) -> str:
    return f"[rank{step % 8}]: RuntimeError: Connection closed by peer [10.0.0.2]:{step % 60000}\n"


def make_unique_error(step: int) -> str:
    field_name = "".join("ghijklmnop"[int(digit)] for digit in str(step))
    return f"ValueError: the field {field_name} of this record cannot be converted to a number\n"


def generate_log(make_line: Callable[[int], str], byte_count: int) -> Iterator[bytes]:
    step = 0
    while byte_count > 0:
        block = "".join(map(make_line, range(step, step + 5000))).encode()
        yield block
        step, byte_count = step + 5000, byte_count - len(block)
    yield FINAL_FAILURE.encode()


def measure_explain(name: str, make_line: Callable[[int], str], megabytes: int, directory: Path) -> None:
    log_path = directory / "job.log"
    with log_path.open("wb") as file:
        file.writelines(generate_log(make_line, megabytes * 10**6))
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "rankrun", "explain", log_path], stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    assert b"[cuda-oom" in output, output
    throughput, peak_megabytes = megabytes / cpu_seconds, usage.ru_maxrss / 1000
    print(
        f"| {name} | {megabytes} | {wall_seconds:.2f} | {cpu_seconds:.2f} | {throughput:.0f} | {peak_megabytes:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="size of the largest log")
    max_megabytes = parser.parse_args().megabytes
    print("| Log | MB | Wall s | CPU s | MB per CPU s | Peak MB |\n| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        # An installed package is already compiled to bytecode, so a warm-up run compiles it and is not measured.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = directory_name
        subprocess.run([sys.executable, "-m", "rankrun", "explain"], input=FINAL_FAILURE.encode(), capture_output=True)
        measure_explain("one traceback", make_training_line, 0, directory)
        measure_explain("training, with a caught error every 1,000 lines", make_training_line, max_megabytes, directory)
        measure_explain("one progress-bar line", make_progress_bar_update, max_megabytes // 20, directory)
        for megabytes in (max_megabytes // 20, max_megabytes // 10, max_megabytes // 5):
            measure_explain("every line the same error", make_repeated_error, megabytes, directory)
        for megabytes in (max_megabytes // 20, max_megabytes // 5):
            measure_explain("every line a new error", make_unique_error, megabytes, directory)


if __name__ == "__main__":
    main()
