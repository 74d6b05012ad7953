"""Runs the log diagnosis on strings, in the test process."""

import io

import pytest

from rankrun.diagnosis.logs.analysis import diagnose_logs
from rankrun.logs.decoding import read_chunks
from rankrun.logs.lines import UNKNOWN_WRITER
from rankrun.logs.reader import read_log


def diagnose_texts(*texts):
    streams = (read_chunks(io.BytesIO(text.encode()), lambda byte_count: None) for text in texts)
    return diagnose_logs([read_log(f"{index}.log", chunks, UNKNOWN_WRITER) for index, chunks in enumerate(streams)])


def assert_diagnosis(text, cause_id, ranks):
    diagnosis = diagnose_texts(text).diagnosis
    assert (diagnosis.id, diagnosis.ranks) == (cause_id, ranks)
    return diagnosis


def parametrize_logs(**cases):
    return pytest.mark.parametrize(("text", "cause_id", "ranks"), cases.values(), ids=cases)
