import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.causes.catalog import load_cases
from rankrun.causes.matching import MAX_CONTEXT_LENGTH, match_case

SAMPLES = [pattern.sample for case in load_cases() for pattern in case.patterns]


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 2",
        "KeyError: 'RANKING'",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "[W socket.cpp:464] [c10d] The server socket cannot be initialized on [::]:29500 (errno: 97 - Address family)",
        "[W socket.cpp:601] [c10d] The client socket has failed to connect to [localhost]:29500 (errno: 99 - Cannot)",
        "NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file: No such file or directory",
        "slurmstepd: error: couldn't chdir to `/srv/x': No such file or directory: going to /tmp instead",
        "UserWarning: Failed to initialize NumPy: No module named 'numpy'",
        "UserWarning: Failed to load image Python extension: image.so: undefined symbol: _ZN3c10",
        "AssertionError: embed_dim must be divisible by num_heads",
        "    assert hidden_size % heads == 0",
        '│ ❱ 12 │   raise RuntimeError("CUDA out of memory")   │',
        "[rank1]:     except MemoryError:",
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "BrokenPipeError: [Errno 32] Broken pipe",
        "ValueError: column 'label' does not exist",
        "LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0,1]",
        "step 10 loss NaN, skipping",
        "sample 4: Killed by a falling tree",
        "OSError: [Errno 28] No space left on device: inotify watch limit reached",
    ],
)
def test_similar_but_unrelated_lines_do_not_match(text):
    assert match_case(text) is None


@pytest.mark.parametrize(
    ("text", "cause_id", "arguments"),
    [
        ("OSError: [Errno 28] No space left on device: '/dev/shm/a'", "shm-exhausted", {}),
        ("unable to open shared memory object </torch_1> in read-write mode: Too many open files (24)", "fd-limit", {}),
        (
            "ImportError: /a/libx.so.1: cannot open shared object file: No such file or directory",
            "missing-module",
            {"library": "libx.so.1"},
        ),
        ("ModuleNotFoundError: No module named 'a.b'", "missing-module", {"module": "a.b"}),
        ("FileNotFoundError: [Errno 2] No such file or directory: '数据/a b'", "missing-file", {"path": "数据/a b"}),
        ("a.py: error: unrecognized arguments: --data_path d", "bad-arguments", {"arguments": "--data_path d"}),
        ("a.py: error: unrecognized arguments: --local_rank=3", "local-rank-argument", {}),
        ("RuntimeErrorKeyError: : 'WORLD_SIZE'", "rendezvous-env-missing", {"variable": "WORLD_SIZE"}),
        ("assert cfg['batch'] % dist.get_world_size() == 0", "batch-indivisible", {}),
        ("ValueError: Batch size 64 is not evenly divisible by world_size 3", "batch-indivisible", {}),
        ("Worker unexpectedly exits with a connection error: SIGKILL by OOM killer, or SIGSEGV", "peer-lost", {}),
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", "cuda-oom", {}),
        ("failed (exitcode: -6)\nWatchdog caught collective operation timeout", "collective-timeout", {}),
        ("no GPUs found!\nThe NVIDIA driver on your system is too old", "cuda-version-mismatch", {}),
        ("Connection closed by peer\nran out of memory, skipping batch\nChildFailedError", "peer-lost", {}),
    ],
)
def test_highest_priority_case_is_returned_with_its_arguments(text, cause_id, arguments):
    case_match = match_case(text)
    assert (case_match.case.id, case_match.arguments) == (cause_id, arguments)


def test_dataloader_worker_error_is_matched_inside_its_wrapper():
    error = "FileNotFoundError: [Errno 2] No such file or directory: 'images/5.jpg'"
    case_match = match_case(
        f"FileNotFoundError: Caught FileNotFoundError in DataLoader worker process 0.\n  open(p)\n{error}\n"
    )
    assert (case_match.line, case_match.arguments) == (error, {"path": "images/5.jpg"})


def test_excluded_line_does_not_hide_later_match():
    assert match_case("raise MemoryError\nMemoryError").line == "MemoryError"


def test_match_inside_long_progress_bar_is_limited_to_max_context_length():
    case_match = match_case("=" * 1_000_000 + "CUDA out of memory" + "=" * 1_000_000)
    assert len(case_match.line) == 2 * MAX_CONTEXT_LENGTH + len("CUDA out of memory")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=4))
def test_joined_lines_return_highest_priority_of_individual_matches(lines):
    assert match_case("\n".join(lines)).case.priority == max(match_case(line).case.priority for line in lines)
