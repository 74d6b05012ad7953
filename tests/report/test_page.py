"""The HTML report, rendered by a real browser."""

import gzip
import json
import shutil

import pytest
from launching import ROOT

STORED_RUN = ROOT / "tests/runs/format_1/script_error"
MARKUP = "</code></title><img src=x onerror=alert(1)><b id=injected>{{ 7*7 }}\"'&amp;"
CRASH = """\
[rank3]: Traceback (most recent call last):
[rank3]:   File "/srv/job/train.py", line 88, in <module>
[rank3]:     loss.backward()
[rank3]: ValueError: {message}
"""


def format_steps(numbers):
    return "".join(f"step {number} loss 0.5\n" for number in numbers)


def test_deadlock_shows_wait_for_graph(jobs, write_page, browser):
    jobs.run("--standalone", "--nproc-per-node=2", ROOT / "examples/deadlock.py", env={"NCCL_DEBUG": "WARN"})
    browser.open(write_page())
    assert browser.sections == ["diagnosis", "timeline", "waits", "stacks", "memory", "evidence", "setup"]
    assert browser.get_texts(".arrow") == ["waiting for each other ⇄"]
    assert sorted(browser.get_texts(".stack .current .source")) == ["dist.barrier()", "score = model(batch).mean()"]
    assert {"torch", "python", "NCCL_DEBUG"} <= set(browser.get_texts("#setup dt"))
    assert browser.console_messages == []


def test_crash_shows_first_failure_and_its_output(jobs, write_page, browser):
    jobs.write_script("""
        import os, sys, time
        if os.environ["RANK"] == "0":
            time.sleep(600)
        print("logging in with", sys.argv[2], os.environ["WANDB_API_KEY"], file=sys.stderr)
        raise KeyError("label")
    """)
    secrets = {"WANDB_API_KEY": "0123abcd" * 5, "NCCL_AUTH_TOKEN": "sesame", "MY_PROJECT": "unannounced"}
    job = jobs.run(
        "--standalone", "--nproc-per-node=2", "--max-restarts=1", "train.py", "--token", "hunter22", env=secrets
    )
    page = write_page()
    browser.open(page)
    assert browser.get_texts(".attempt summary b") == ["Attempt 2", "Attempt 1"]
    first, second = browser.get_texts(".attempt[open] .timeline-row")[:2]
    assert first.startswith("rank 1 root cause failed first exit code 1")
    assert second.startswith("rank 0 stopped · SIGTERM")
    assert browser.get_texts(".evidence-line") == ["KeyError: 'label'"]
    assert "logging in with *** ***" in browser.get_texts(".excerpt div")
    assert "waits" not in browser.sections
    shareable_text = page.read_text() + json.dumps(job.report)
    assert [secret for secret in ("hunter22", *secrets.values()) if secret in shareable_text] == []


@pytest.mark.parametrize(("lang", "width", "scheme"), [("en", 1100, "light"), ("zh", 390, "dark")])
def test_page_of_1024_ranks_fits_size_and_viewport_limits(write_page, large_run, browser, lang, width, scheme):
    page = write_page(large_run, "--lang", lang)
    browser.open(page, width, scheme)
    assert page.stat().st_size < 200_000
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate("document.documentElement.scrollHeight") < 5000
    assert browser.get_texts("h2")[0] == {"en": "Timeline", "zh": "时间线"}[lang]
    assert (
        browser.get_texts(".attempt[open] .timeline-row b")[0]
        == browser.get_texts(".group.root-cause b")[0]
        == "rank 613"
    )
    assert browser.get_texts(".attempt[open] summary code") == ["NCCL_P2P_DISABLE=1"]
    assert len(browser.get_texts(".notices details")) == 1
    assert browser.evaluate("document.querySelectorAll('.plot path.root-cause').length") == 2
    red = int(browser.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])
    assert (red < 128) == (scheme == "dark")
    assert browser.console_messages == []


def test_user_text_is_escaped_and_no_resource_is_loaded(jobs, write_page, browser):
    log = jobs.directory / "<i>.log"
    log.write_bytes(f"{MARKUP} \x1b[31m\u202e\n{CRASH.format(message=MARKUP)}".encode().replace(b"loss", b"\xff"))
    browser.open(write_page(log))
    assert browser.get_texts(".excerpt div code")[0] == MARKUP + r" \u202e"
    assert MARKUP in browser.get_texts("blockquote")[0]
    assert (
        browser.evaluate(
            "document.querySelectorAll('img, i, #injected, script, [src], [href]:not([href^=\"#\"])').length"
        )
        == 0
    )
    assert browser.console_messages == []
    browser.evaluate("document.body.insertAdjacentHTML('beforeend', '<img src=\"page.html\">')")
    assert "Content Security Policy" in browser.open(jobs.directory / "page.html").console_messages[0]["message"]


@pytest.mark.parametrize("source_type", ["file", "gzip", "pipe"])
def test_log_excerpt_shows_context_lines(jobs, write_page, browser, source_type):
    text = f"{format_steps(range(60_000))}1%\r99%\npassword: hunter2\n{CRASH.format(message='no')}goodbye\n".encode()
    log = jobs.directory / "job.log"
    log.write_bytes(gzip.compress(text) if source_type == "gzip" else text)
    with log.open("rb") as file:
        browser.open(write_page("-", stdin=file) if source_type == "pipe" else write_page(log))
    assert browser.sections == ["diagnosis", "evidence", "sources"]
    assert browser.get_texts(".evidence-line span") == ["60006"]
    lines = browser.get_texts(".excerpt div code")
    assert lines[-8:-5] == ["step 59999 loss 0.5", "99%", "password: ***"]
    assert lines[-2:] == ["[rank3]: ValueError: no", "goodbye"]


def test_healthy_log_has_no_empty_section(jobs, write_page, browser):
    browser.open(write_page(jobs.write_script(format_steps(range(9)), name="job.log")))
    assert browser.sections == ["diagnosis", "sources"]


def test_unknown_exit_codes_and_root_cause_on_another_node(jobs, write_page, browser):
    run_directory = shutil.copytree(STORED_RUN, jobs.directory / "run")
    report = json.loads((run_directory / "report.json").read_text())
    report["attempts"][0]["cause"]["ranks"] = [9]
    for rank in report["attempts"][0]["ranks"]:
        rank["status"] = None
    (run_directory / "report.json").write_text(json.dumps(report))
    (run_directory / "memory.json").write_text('{"limit": 1, "sam')
    browser.open(write_page(run_directory))
    assert "exited, exit code unknown" in browser.get_texts(".timeline-row")[0]
    assert browser.get_texts(".attempt .note b") == ["The root cause, rank 9, ran on another node."]
    assert "memory" not in browser.sections


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_stored_format_1_run_is_rendered(jobs, write_page, lang):
    """Never regenerate the fixture: it represents run directories that users have kept."""
    page = write_page(STORED_RUN, "--lang", lang).read_text()
    assert all(f'id="{section}"' in page for section in ("timeline", "memory", "evidence", "setup"))
    report = json.loads(jobs.run("explain", "--json", "--lang", lang, STORED_RUN).stdout)
    assert (report["outcome"], report["cause"]["id"], report["cause"]["ranks"]) == ("failed", "script-error", [1])


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("job.log >&-", "standard output is closed"),
        ("job.log >/dev/full", "cannot write standard output"),
        ("job.log --html missing/page.html", "cannot write missing/page.html"),
        ("--html job.log", "will not write the page over job.log"),
    ],
)
def test_unwritable_output_prints_one_error_line(jobs, arguments, expected_error):
    log = jobs.write_script(CRASH, name="job.log")
    job = jobs.run(f"rankrun explain {arguments}", command=("sh", "-c"))
    assert (job.exit_code, job.stderr.count("\n"), log.read_text()) == (2, 1, CRASH)
    assert expected_error in job.stderr
