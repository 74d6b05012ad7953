"""Run directories written by release 0.1.0 (format 1) must open in every later release. Never regenerate them."""

import json
from pathlib import Path
from typing import Union

import msgspec
import pytest

from rankrun.model import events

FIXTURES = Path(__file__).parent / "format_1"
EXPECTED_RESULTS = {
    "crash": ("failed", "missing-file"),
    "deadlock": ("hung", "collective-mismatch"),
    "success": ("succeeded", None),
}

pytestmark = pytest.mark.parametrize("name", EXPECTED_RESULTS)


@pytest.mark.parametrize(("lang", "file_name"), [("en", "report.json"), ("zh", "report.zh.json")])
def test_explain_prints_the_stored_report_unchanged(jobs, name, lang, file_name):
    report = json.loads(jobs.run("explain", "--json", "--lang", lang, FIXTURES / name).stdout)
    assert report == json.loads((FIXTURES / name / file_name).read_bytes())
    assert (report["outcome"], report["cause"] and report["cause"]["id"]) == EXPECTED_RESULTS[name]


def test_explain_renders_the_stored_run_as_html(jobs, tmp_path, name):
    assert jobs.run("explain", "--html", "page.html", FIXTURES / name).exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert all(f'id="{section}"' in page for section in ("timeline", "memory", "setup"))
    assert (EXPECTED_RESULTS[name][1] or "success.py") in page


def test_events_keep_their_serialized_tags_and_keys(name):
    decoder = msgspec.json.Decoder(Union[tuple(events.Event.__subclasses__())])  # noqa: UP007
    lines = (FIXTURES / name / "events.jsonl").read_bytes().splitlines()
    assert lines
    for line in lines:
        assert json.loads(msgspec.json.encode(decoder.decode(line))) == json.loads(line)
