"""Invariants of every case and message."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest

from rankrun.causes.catalog import find_case, load_cases, read_tables
from rankrun.causes.formatting import get_placeholders
from rankrun.causes.matching import match_case, match_pattern
from rankrun.report.catalog import render_markdown

parametrize_cases = pytest.mark.parametrize("case", load_cases(), ids=lambda case: f"{case.id}/{case.name}")
CHINESE = re.compile("[\u4e00-\u9fff]")


def find_duplicates(items):
    return [item for item, count in Counter(items).items() if count > 1]


def test_names_are_unique_and_each_id_has_a_general_case():
    assert not find_duplicates((case.id, case.name) for case in load_cases())
    assert {case.id for case in load_cases()} == {case.id for case in load_cases() if case.name is None}


def test_unknown_case_raises_key_error():
    with pytest.raises(KeyError):
        find_case("cuda-oom", "no-such-case")


def test_named_case_inherits_omitted_text_from_general_case():
    general, named = find_case("cuda-oom", None).text, find_case("cuda-oom", "too-big").text
    assert named.summary == general.summary
    assert named.explanation != general.explanation


@parametrize_cases
def test_case_text_has_same_placeholders_in_both_languages_and_formats_without_arguments(case):
    summary, explanation, fixes = case.text.summary, case.text.explanation, case.text.fixes
    for templates in (summary, fixes):
        assert list(map(get_placeholders, templates.en)) == list(map(get_placeholders, templates.zh))
    assert not get_placeholders(summary.en[-1])
    assert not get_placeholders(explanation.en) | get_placeholders(explanation.zh)
    assert not all(map(get_placeholders, fixes.en))
    assert all(map(CHINESE.search, (*summary.zh, explanation.zh, *fixes.zh)))
    assert not any(map(CHINESE.search, (*summary.en, explanation.en, *fixes.en)))


@parametrize_cases
def test_each_sample_matches_its_pattern_and_no_higher_priority_case(case):
    for pattern in case.patterns:
        assert match_pattern(case, pattern, pattern.sample), pattern.literal
        assert match_case(pattern.sample).case == case, pattern.literal
        assert match_case(f"[default0]:[rank12]: {pattern.sample}\r\n") or "^" in pattern.regex, pattern.literal
        assert not re.search(r"(?<!\\)\.[*+]", pattern.regex or ""), pattern.literal


def test_message_keys_are_unique_and_have_same_placeholders_in_both_languages():
    messages = [item for table in read_tables("messages").values() for item in table.items()]
    assert not find_duplicates(key for key, _ in messages)
    for key, message in messages:
        assert message.keys() == {"en", "zh"}, key
        assert get_placeholders(message["en"]) == get_placeholders(message["zh"]), key


def test_docs_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs/causes.md"
    introduction, marker, _ = page.read_text("utf-8").partition("generated from the catalog. -->\n")
    expected = f"{introduction}{marker}\n{render_markdown()}"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(expected, "utf-8")
    is_current = page.read_text("utf-8") == expected  # Kept out of the assert, whose diff would take minutes.
    assert is_current, "run UPDATE_DOCS=1 pytest tests/causes"
