import pytest

from rankrun.causes.formatting import MAX_ARGUMENT_LENGTH, describe_diagnosis, format_ranks
from rankrun.model.diagnoses import Diagnosis, Message


@pytest.mark.parametrize(
    ("ranks", "english", "chinese"),
    [
        ((3,), "rank 3", "rank 3"),
        ((7, 0, 2, 3, 4, 5, 6, 6), "ranks 0, 2-7", "rank 0、2-7"),
        (range(0, 252, 2), "ranks 0, 2, 4, 6, 8, 10 and 120 more", "rank 0、2、4、6、8、10 及另外 120 个 rank"),
    ],
)
def test_ranks_are_formatted_as_ranges(ranks, english, chinese):
    assert (format_ranks(ranks, "en"), format_ranks(ranks, "zh")) == (english, chinese)


@pytest.mark.parametrize(
    ("ranks", "path", "summary"),
    [
        ((1, 2), "a.jpg", "Ranks 1-2 could not find a.jpg."),
        ((), "a.jpg", "The job could not find a.jpg."),
        ((1,), "", "Rank 1 could not find a file."),
        ((), "", "A file was not found."),
        ((1,), "{ranks}/{0.__class__}", "Rank 1 could not find {ranks}/{0.__class__}."),
    ],
)
def test_summary_uses_first_template_with_all_arguments(ranks, path, summary):
    assert (
        describe_diagnosis(Diagnosis("missing-file", None, "certain", ranks, arguments={"path": path}), "en").summary
        == summary
    )


def test_truncated_argument_keeps_both_ends():
    summary = describe_diagnosis(
        Diagnosis("missing-file", None, "certain", arguments={"path": f"/a{'x' * 9000}z.jpg"}), "en"
    ).summary
    assert len(summary) < MAX_ARGUMENT_LENGTH + 50
    assert "/ax" in summary
    assert "xz.jpg" in summary


def test_specific_fixes_come_first_and_fix_with_missing_arguments_is_omitted():
    message = Message("ranks_one", {"numbers": 4})
    without_arguments = describe_diagnosis(Diagnosis("port-in-use", None, "certain"), "zh")
    with_arguments = describe_diagnosis(
        Diagnosis("port-in-use", None, "certain", arguments={"port": 81}, fixes=(message,), details=(message,)), "zh"
    )
    assert with_arguments.details == with_arguments.fixes[:1] == ("rank 4",)
    assert ":81" in with_arguments.fixes[1]
    assert with_arguments.fixes[2:] == without_arguments.fixes


def test_truncation_never_separates_a_secret_from_its_name():
    for suffix_length in range(120, 160):
        error = f"ValueError: {'x' * 300} --api-key hunter2hunter2 {'y' * suffix_length}"
        diagnosis = Diagnosis("script-error", None, "certain", (0,), arguments={"error": error})
        assert "ter2" not in describe_diagnosis(diagnosis, "en").summary
