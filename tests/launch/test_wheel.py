"""The built wheel, installed outside the checkout."""

import subprocess
import sys

from launching import GLOO, ROOT


def test_installed_wheel_launches_and_diagnoses_a_job(jobs):
    def run_module(*argv, **options):
        subprocess.run([sys.executable, "-m", *argv], check=True, capture_output=True, **options)

    site = jobs.directory / "site"
    run_module("hatchling", "build", "-t", "wheel", "-d", jobs.directory, cwd=ROOT)
    run_module("pip", "install", "--no-deps", "--no-index", "--target", site, *jobs.directory.glob("*.whl"))
    jobs.write_script(GLOO, "import rankrun\nprint(rankrun.__file__)\nopen('not-there')")
    job = jobs.run("train.py", command=[site / "bin/rankrun"], env={"PYTHONPATH": str(site)})
    assert job.stdout.startswith(str(site))
    assert (job.cause["id"], job.report["attempts"][0]["start"]["mode"]) == ("missing-file", "warm")
