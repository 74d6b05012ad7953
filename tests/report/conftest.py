import base64
import json
import os
import re
import shutil
import subprocess
import urllib.request

import pytest
from launching import TIMEOUT_SECONDS, wait_until

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage""".split()
_DISABLE_DNS_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND"


class Browser:
    """Headless Chromium, driven by a minimal WebDriver client."""

    def __init__(self, port, profile):
        self._url = f"http://127.0.0.1:{port}/session"
        flags = [*_FLAGS, _DISABLE_DNS_FLAG, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        capabilities = {
            "goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._url += "/" + self._send_request("", {"capabilities": {"alwaysMatch": capabilities}})["sessionId"]

    def open(self, file, width=1100, scheme="light"):
        self._call_devtools(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        self._call_devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._send_request("/url", {"url": file.as_uri()})
        return self

    def evaluate(self, expression):
        return self._send_request("/execute/sync", {"script": f"return {expression}", "args": []})

    def get_texts(self, selector):
        texts = self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(element => element.textContent)"
        )
        return [" ".join(text.split()) for text in texts]

    @property
    def sections(self):
        return self.evaluate("[...document.querySelectorAll('section')].map(element => element.id)")

    @property
    def console_messages(self):
        """The messages logged since the last access, including Content Security Policy violations."""
        return self._send_request("/se/log", {"type": "browser"})

    def take_screenshot(self):
        width, height = self.evaluate("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        return base64.b64decode(
            self._call_devtools("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"]
        )

    def close(self):
        self._send_request("", None, "DELETE")

    def _call_devtools(self, command, **parameters):
        return self._send_request("/goog/cdp/execute", {"cmd": command, "params": parameters})

    def _send_request(self, path, body, method="POST"):
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=TIMEOUT_SECONDS
        ) as response:
            return json.load(response)["value"]


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if missing := [program for program in ("chromium", "chromedriver") if not shutil.which(program)]:
        (pytest.fail if os.environ.get("TESTS_REQUIRE_ALL_TOOLS") else pytest.skip)(f"needs {', '.join(missing)}")
    directory = tmp_path_factory.mktemp("browser")
    log = directory / "driver.log"
    with log.open("wb") as output, subprocess.Popen(["chromedriver", "--port=0"], stdout=output) as driver:
        try:
            port = wait_until(lambda: re.search(r"successfully on port (\d+)", log.read_text()), "for chromedriver")[1]
            browser = Browser(port, directory / "profile")
            yield browser
            browser.close()
        finally:
            driver.terminate()


@pytest.fixture
def write_page(jobs):
    """Return a function that runs `rankrun explain --html` with the given arguments and returns the page's path."""

    def run_explain(*argv, **options):
        job = jobs.run("explain", "--html", "page.html", *argv, **options)
        assert (job.exit_code, job.stderr) == (0, "")
        return jobs.directory / "page.html"

    return run_explain


@pytest.fixture
def large_run(tmp_path):
    """A run directory with 1,024 ranks: one rank crashes in seven attempts, and stalls in the eighth."""
    import msgspec

    from rankrun.model import events
    from rankrun.model.diagnoses import Diagnosis, Evidence, RankLocation
    from rankrun.model.exceptions import Frame
    from rankrun.model.report import MemoryRecord, MemorySample, RunInfo, StartInfo, WorkerResult
    from rankrun.report.builder import ReportBuilder
    from rankrun.report.json import render_report

    ranks, root_cause_rank, run_start_time, attempt_seconds = range(1024), 613, 1.7e9, 9000
    other_ranks = tuple(rank for rank in ranks if rank != root_cause_rank)
    main_frame = Frame("/srv/job/train.py", 140, "<module>", "main()")
    load_frame = Frame("/srv/job/data.py", 31, "read_shard", "data = shard.read()")
    step_frame = Frame("/srv/job/train.py", 88, "step", "loss.backward()")
    crash = Diagnosis(
        "script-error",
        None,
        "certain",
        (root_cause_rank,),
        load_frame,
        (Evidence("OSError: Stale file handle", root_cause_rank),),
    )
    locations = (
        RankLocation((root_cause_rank,), load_frame, (main_frame, load_frame)),
        RankLocation(other_ranks, step_frame, (main_frame, step_frame), (root_cause_rank,)),
    )
    stall = Diagnosis("rank-stalled", None, "likely", (root_cause_rank,), load_frame, rank_locations=locations)
    run_events = [events.RunStarted(RunInfo("run", ("rankrun", "train.py"), "/srv/job", "node0", "0.1.0"))]
    for index, diagnosis in enumerate([*[crash] * 7, stall]):
        start, end = run_start_time + index * attempt_seconds, run_start_time + (index + 1) * attempt_seconds - 60
        results, remedies = tuple(WorkerResult(rank, rank) for rank in ranks), ("NCCL_P2P_DISABLE=1",) * (index == 7)
        run_events.append(events.AttemptStarted(index, StartInfo("warm", ""), results, remedies, time=start))
        for rank in ranks:
            exit_code, delay = (
                (1, -1) if rank == root_cause_rank and diagnosis is crash else (-15 if rank % 50 else 1, rank / 100)
            )
            run_events.append(events.WorkerExited(WorkerResult(rank, rank, exit_code), time=end + delay))
        run_events.append(events.DiagnosisUpdated(diagnosis, time=end - 0.5))
        run_events.append(events.AttemptEnded("hung" if diagnosis is stall else "failed", diagnosis, time=end + 11))
    run_events += [events.NoticeIssued(None, stall, time=end - 600), events.RunEnded("hung", stall)]
    directory = tmp_path / "large"
    directory.mkdir()
    (directory / "rankrun.json").write_text('{"format": 1, "lang": "en"}')
    for lang, name in (("en", "report.json"), ("zh", "report.zh.json")):
        builder = ReportBuilder(lang)
        for event in run_events:
            builder.apply_event(event)
        (directory / name).write_bytes(render_report(builder.build_report()))
    sizes = [
        {rank: (900 + rank % 97 + sample_index % 30 * (40 if rank == root_cause_rank else 3)) << 20 for rank in ranks}
        for sample_index in range(239)
    ]
    samples = tuple(
        MemorySample(run_start_time + 300 * sample_index, sum(usage.values()), usage)
        for sample_index, usage in enumerate(sizes)
    )
    (directory / "memory.json").write_bytes(msgspec.json.encode(MemoryRecord(3 << 39, samples)))
    return directory
