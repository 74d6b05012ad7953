"""Sampling of memory usage over time."""

from pathlib import Path

from rankrun.host.memory import MemoryLimit
from rankrun.model.report import MemorySample
from rankrun.runs import directory
from rankrun.runs.memory_sampler import MAX_SAMPLE_COUNT, MemorySeries

WEEK_SECONDS = 7 * 86400


def test_week_long_series_is_bounded_evenly_spaced_and_keeps_peaks():
    series = MemorySeries()
    for second in range(0, WEEK_SECONDS, 2):
        series.add(MemorySample(second, 1, {0: 99 if second == 1234 else 1}))
    times = [sample.time for sample in series.samples]
    assert MAX_SAMPLE_COUNT // 2 <= len(times) <= MAX_SAMPLE_COUNT
    assert max(later - earlier for earlier, later in zip([0, *times], times, strict=False)) < WEEK_SECONDS / 100
    assert [sample.ranks[0] for sample in series.samples[:2]] == [99, 1]


def test_cgroup_usage_excludes_page_cache(tmp_path):
    (tmp_path / "memory.current").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 600\nshmem 100\ninactive_file 200\nactive_file 100\n")
    assert MemoryLimit(2000, tmp_path).read_usage() == 700


def test_memory_of_each_worker_is_recorded(jobs):
    jobs.write_script("""
        import os, time
        allocation = b"x" * (int(os.environ["RANK"]) * 100 << 20)
        time.sleep(600)
    """)
    job = jobs.start("--standalone", "--nproc-per-node=2", "train.py")
    run_directory = Path(job.wait_until(lambda: job.report.get("run"))["folder"])

    def read_record_after_allocation():
        record = directory.read_memory(run_directory)
        return record and record.samples[-1].ranks.get(1, 0) > 100 << 20 and record

    record = job.wait_until(read_record_after_allocation)
    assert record.samples[-1].ranks[0] < 100 << 20 < record.samples[-1].used < record.limit
