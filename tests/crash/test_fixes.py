"""Fixes that use the agent's information about the job and the host."""

import pytest

PARSER_SCRIPT = """
import argparse, os
parser = argparse.ArgumentParser()
parser.add_argument("--global-batch-size", type=int, default=256)
parser.add_argument("--data-path")
args = parser.parse_args()
world = int(os.environ["WORLD_SIZE"])
"""


@pytest.mark.parametrize(
    "divisibility_check",
    [
        "assert args.global_batch_size % world == 0, 'Batch size must be divisible by world size.'",
        "assert args.global_batch_size % world == 0",
        "if args.global_batch_size % world:\n    raise ValueError(f'batch size 256 is not divisible by {world} GPUs')",
    ],
)
def test_fix_suggests_divisible_batch_sizes(jobs, divisibility_check):
    cause = jobs.run("--nproc-per-node=3", jobs.write_script(PARSER_SCRIPT, divisibility_check)).cause
    assert cause["id"] == "batch-indivisible"
    assert "255 or 258, or a world size of 2" in cause["fixes"][0]


@pytest.mark.parametrize(
    ("argument", "expected_fix"),
    [
        ("--data_path=x", "Replace --data_path with --data-path."),
        ("--nproc-per-node=2", "put it before the script's name"),
    ],
)
def test_fix_corrects_unrecognized_argument(jobs, argument, expected_fix):
    job = jobs.run(jobs.write_script(PARSER_SCRIPT), argument)
    assert (job.exit_code, job.cause["id"]) == (2, "bad-arguments")
    assert expected_fix in job.cause["fixes"][0]


@pytest.mark.parametrize(
    ("path", "expected_fix"),
    [
        ("images/train", "Found {directory}/data/images/train."),
        ("data/imgaes/train", "Similar existing paths: {directory}/data/images/train."),
        ("~/data/images", "whitespace. Found {directory}/data/images."),
        ("mounted/train", "{directory}/mounted is a symbolic link to /not/mounted"),
        ("data/other/train", "looked for at {directory}/data/other/train; only {directory}/data exists"),
    ],
)
def test_fix_for_missing_path_names_resolved_and_similar_paths(jobs, path, expected_fix):
    (jobs.directory / "data/images/train").mkdir(parents=True)
    (jobs.directory / "mounted").symlink_to("/not/mounted")
    cause = jobs.run(
        jobs.write_script("import os, sys\nos.listdir(sys.argv[1])"), path, env={"HOME": str(jobs.directory)}
    ).cause
    assert cause["id"] == "missing-file"
    assert expected_fix.format(directory=jobs.directory) in cause["fixes"][0]


def test_file_created_after_the_failure_is_not_reported_as_wrong_path(jobs):
    cause = jobs.run(jobs.write_script("try:\n    open('last.pt')\nfinally:\n    open('last.pt', 'w')")).cause
    assert f"{jobs.directory}/last.pt exists now" in cause["fixes"][0]
